from importlib.metadata import version
from typing import Any

import torch
from PIL.Image import Image

from benchmarks.calls import Call, Description, Generated
from omnizoo import LLM, SamplingParams


class Engine:
    def __init__(self, model: str, **options: Any) -> None:
        self._llm = LLM(model, device="cpu", **{"speculative_config": False} | options)
        self._quantization = options.get("quantization")

    def describe(self) -> Description:
        precision = self._llm._front.config.precision
        instructions = getattr(self._llm._front.model.kernels, "instruction_set", self._llm.kernels)
        arithmetic = "bfloat16" if precision.is_approximate and instructions == "avx512_bf16" else "float32"
        cache = str(precision.kv_cache).removeprefix("torch.")
        return Description(
            version=f"omnizoo {version('omnizoo')}, torch {torch.__version__}",
            precision=f"{self._quantization} and {arithmetic}" if self._quantization else arithmetic,
            settings=f"{instructions} kernels, {cache} KV cache, {torch.get_num_threads()} threads",
        )

    def clear_caches(self) -> None:
        self._llm.reset_prefix_cache()
        self._llm.reset_mm_cache()

    def generate(self, call: Call, images: list[Image]) -> Generated:
        params = SamplingParams(temperature=0, max_tokens=call.num_new_tokens, ignore_eos=not call.is_page)
        outputs = self._llm.generate(call.as_prompts([call.pdf] if call.pdf else images), params, use_tqdm=False)
        return Generated(
            prompt_lengths=[len(output.prompt_token_ids) for output in outputs],
            answer_lengths=[len(output.outputs[0].token_ids) for output in outputs],
            first_token_time=min(output.metrics.first_token_time for output in outputs),
            text=outputs[0].outputs[0].text,
        )
