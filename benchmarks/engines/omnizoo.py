from importlib.metadata import version

import torch
from PIL.Image import Image

from benchmarks.calls import Call, Generated
from omnizoo import LLM, SamplingParams


class Engine:
    def __init__(self, model_folder: str) -> None:
        self._llm = LLM(model_folder, dtype="float32", device="cpu")

    def describe(self) -> str:
        settings = f"float32, {self._llm.kernels} kernels, {torch.get_num_threads()} threads"
        return f"{version('omnizoo')}, torch {torch.__version__}, {settings}"

    def generate(self, call: Call, images: list[Image]) -> Generated:
        prompts = [{"prompt": prompt, "mm_processor_kwargs": call.processor_options} for prompt in call.prompts]
        for prompt, image in zip(prompts, images, strict=False):
            prompt["multi_modal_data"] = {"image": image}
        params = SamplingParams(temperature=0, max_tokens=call.num_new_tokens, ignore_eos=True)
        outputs = self._llm.generate(prompts, params, use_tqdm=False)
        return Generated(
            prompt_lengths=[len(output.prompt_token_ids) for output in outputs],
            answer_lengths=[len(output.outputs[0].token_ids) for output in outputs],
            first_token_time=min(output.metrics.first_token_time for output in outputs),
        )
