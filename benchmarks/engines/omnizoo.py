from importlib.metadata import version

import torch
from PIL.Image import Image

from benchmarks.calls import Call, Description, Generated
from omnizoo import LLM, SamplingParams
from omnizoo.cli.bench import cpu_features


class Engine:
    def __init__(self, model: str, dtype: str, quantization: str | None = None) -> None:
        self._llm = LLM(model, dtype=dtype, quantization=quantization, device="cpu")
        arithmetic = "bfloat16" if dtype == "auto" and "avx512_bf16" in cpu_features() else "float32"
        self._precision = f"{quantization} products, {arithmetic}" if quantization else arithmetic

    def describe(self) -> Description:
        return Description(
            version=f"omnizoo {version('omnizoo')}, torch {torch.__version__}",
            precision=self._precision,
            settings=f"{self._llm.kernels} kernels, {torch.get_num_threads()} threads",
        )

    def generate(self, call: Call, images: list[Image]) -> Generated:
        params = SamplingParams(temperature=0, max_tokens=call.num_new_tokens, ignore_eos=True)
        outputs = self._llm.generate(call.as_prompts(images), params, use_tqdm=False)
        return Generated(
            prompt_lengths=[len(output.prompt_token_ids) for output in outputs],
            answer_lengths=[len(output.outputs[0].token_ids) for output in outputs],
            first_token_time=min(output.metrics.first_token_time for output in outputs),
        )
