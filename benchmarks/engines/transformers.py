import time

import torch
import transformers
from PIL.Image import Image

from benchmarks.calls import Call, Description, Generated


class _Clock(transformers.StoppingCriteria):
    """Asked after every token whether to stop, so it sees when the first one came."""

    first_token_time: float | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor, **_: object) -> torch.Tensor:
        self.first_token_time = self.first_token_time or time.time()
        return torch.zeros(len(input_ids), dtype=torch.bool)


class Engine:
    def __init__(self, model: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._processor = transformers.AutoProcessor.from_pretrained(model)
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)

    def describe(self) -> Description:
        return Description(
            version=f"transformers {transformers.__version__}, torch {torch.__version__}",
            precision="float32",
            settings=f"{type(self._processor.image_processor).__name__}, {torch.get_num_threads()} threads",
        )

    def generate(self, call: Call, images: list[Image]) -> Generated:
        inputs = self._processor(
            text=call.prompts,
            images=[[image] for image in images] or None,
            return_tensors="pt",
            images_kwargs=dict(call.processor_options),
        )
        clock = _Clock()
        # granite-docling's own configuration turns the KV cache off.
        options = {"use_cache": True} | ({} if call.is_page else {"eos_token_id": None})
        with torch.inference_mode():
            sequences = self._model.generate(
                **inputs, do_sample=False, max_new_tokens=call.num_new_tokens, stopping_criteria=[clock], **options
            )
        answers = sequences[:, inputs["input_ids"].shape[1] :]
        texts = self._processor.batch_decode(answers, skip_special_tokens=True)
        return Generated(
            prompt_lengths=inputs["attention_mask"].sum(dim=1).tolist(),
            answer_lengths=[len(answer) for answer in answers],
            first_token_time=clock.first_token_time,
            text=texts[0],
        )
