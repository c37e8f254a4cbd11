import time
from typing import Any

import numpy as np
import openvino
import openvino_genai
from PIL.Image import Image

from benchmarks.calls import Call, Description, Generated


class _Clock(openvino_genai.StreamerBase):
    """Takes token ids. A streamer of text would wait for a few tokens before it gave the first."""

    first_token_time = 0.0

    def write(self, _: Any) -> openvino_genai.StreamingStatus:
        self.first_token_time = self.first_token_time or time.time()
        return openvino_genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass


class Engine:
    """It takes one request at a time."""

    def __init__(self, model: str, precision: str) -> None:
        # The default, paged attention, is several times slower on Qwen3.5's prompt, and no quicker on Qwen2-VL's.
        # The system may drop mapped weights during the others' turns, and reading them again would count.
        self._pipeline = openvino_genai.VLMPipeline(model, "CPU", ATTENTION_BACKEND="SDPA", ENABLE_MMAP=False)
        self._precision = precision

    def describe(self) -> Description:
        arithmetic = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
        return Description(
            version=f"OpenVINO GenAI {openvino_genai.__version__}",
            precision=self._precision,
            settings=f"SDPA attention, {arithmetic} arithmetic",
        )

    def generate(self, call: Call, images: list[Image]) -> Generated:
        (prompt,), clock = call.prompts, _Clock()
        config = openvino_genai.GenerationConfig(
            max_new_tokens=call.num_new_tokens, ignore_eos=True, apply_chat_template=False
        )
        tensors = [openvino.Tensor(np.array(image)) for image in images]
        answer = self._pipeline.generate(prompt, images=tensors, generation_config=config, streamer=clock)
        return Generated(
            prompt_lengths=[answer.perf_metrics.get_num_input_tokens()],
            answer_lengths=[answer.perf_metrics.get_num_generated_tokens()],
            first_token_time=clock.first_token_time,
            text=answer.texts[0],
        )
