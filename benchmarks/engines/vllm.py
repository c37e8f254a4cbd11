import time

import torch
import vllm
from PIL.Image import Image

from benchmarks.calls import Call, Description, Generated


class Engine:
    def __init__(self, model: str, dtype: str, is_compiled: bool, max_model_len: int, longest_edge: int) -> None:
        self._dtype, self._mode = dtype, "compiled" if is_compiled else "eager"
        self._llm = vllm.LLM(
            model,
            dtype=dtype,
            enforce_eager=not is_compiled,
            max_num_seqs=16,
            max_model_len=max_model_len,
            skip_mm_profiling=True,
            limit_mm_per_prompt={"image": 1},
            mm_processor_kwargs={"size": {"longest_edge": longest_edge}},
            # On a CPU this share of all memory must be free at the start, though the cache's size is fixed.
            gpu_memory_utilization=0.1,
            disable_log_stats=False,  # or outputs do not say when their first token came
        )

    def describe(self) -> Description:
        return Description(
            version=f"vLLM {vllm.__version__}, torch {torch.__version__}",
            precision=self._dtype,
            settings=f"{self._mode}, {torch.get_num_threads()} threads",
        )

    def clear_caches(self) -> None:
        self._llm.reset_prefix_cache()
        self._llm.reset_mm_cache()
        self._llm.llm_engine.reset_encoder_cache()

    def generate(self, call: Call, images: list[Image]) -> Generated:
        params = vllm.SamplingParams(temperature=0, max_tokens=call.num_new_tokens, ignore_eos=not call.is_page)
        outputs = self._llm.generate(call.as_prompts(images), params, use_tqdm=False)
        first = min(output.metrics.first_token_ts for output in outputs)
        return Generated(
            prompt_lengths=[len(output.prompt_token_ids) for output in outputs],
            answer_lengths=[len(output.outputs[0].token_ids) for output in outputs],
            first_token_time=first - time.monotonic() + time.time(),
            text=outputs[0].outputs[0].text,
        )
