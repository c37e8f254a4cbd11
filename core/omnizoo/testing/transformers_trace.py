"""Running a request through transformers' own classes, and noting each stage. A checkpoint's code is never run."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from omnizoo.checkpoint import open_files
from omnizoo.testing.traces import Case, Trace, read_case
from omnizoo.types import CheckpointError

_STEPS = 4
_LIKELIEST = 20


def read_config(folder: Path) -> Any:
    model_type = open_files(str(folder), "config.json").json("config.json").get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"transformers {transformers.__version__} has no model of type {model_type!r}, and code that comes with a "
            "checkpoint is never run. Upgrade transformers, or write a pack from the authors' outputs."
        )
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def model_class(config: Any) -> Any:
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:  # where models that hear are listed
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def _load_processor(folder: Path, config: Any) -> Any:
    try:
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except ImportError:
        if type(config) not in transformers.PROCESSOR_MAPPING:
            raise
    # Video processors need torchvision, and video is not compared.
    whole: Any = transformers.PROCESSOR_MAPPING[type(config)]
    parts = [name for name in whole.get_attributes() if name != "video_processor"]
    without_video: Any = type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: parts)})
    return without_video.from_pretrained(folder, trust_remote_code=False)


class Reference:
    """A checkpoint in transformers, on the CPU, in float32."""

    def __init__(self, folder: str | os.PathLike[str], processor: Any = None) -> None:
        self.folder = Path(folder).expanduser()
        if not self.folder.is_dir():
            raise CheckpointError(f"{folder} is not a folder. Download the model, or use make_tiny_checkpoint.")
        self._config = read_config(self.folder)
        try:
            self._processor = processor or _load_processor(self.folder, self._config)
        except (ImportError, OSError, TypeError, ValueError) as error:  # TypeError: it cannot do without video
            raise CheckpointError(
                f"transformers cannot load the processor of {folder}. Build it, and pass it as processor. {error}"
            ) from error

    def case(self, request: Any, options: Mapping[str, Any] | None) -> Case:
        extractor = getattr(self._processor, "feature_extractor", None)
        return read_case(request, getattr(extractor, "sampling_rate", None), options)

    def trace(self, case: Case) -> Trace:
        inputs, decoder = self._inputs(case), self._model.get_decoder()
        seen: dict[str, Tensor] = {}

        def note_embeddings(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            given = keywords.get("inputs_embeds")
            rows = self._model.get_input_embeddings()(inputs["input_ids"]) if given is None else given
            seen.setdefault("embeddings", rows[0].clone())

        def note_positions(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            ids = keywords["position_ids"] if "position_ids" in keywords else arguments[1]
            seen.setdefault("positions", ids.reshape(-1, ids.shape[-1]).T.long().contiguous())

        # The checkpoint's own settings could sample, penalise, or stop early.
        self._model.generation_config = transformers.GenerationConfig(
            max_new_tokens=_STEPS, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        with ExitStack() as hooks, torch.no_grad():
            hooks.enter_context(decoder.register_forward_pre_hook(note_embeddings, with_kwargs=True))
            if rotary := getattr(decoder, "rotary_emb", None):
                hooks.enter_context(rotary.register_forward_pre_hook(note_positions, with_kwargs=True))
            logits = torch.cat(self._model.generate(**inputs).logits)
        top = logits.log_softmax(-1).topk(min(_LIKELIEST, logits.shape[-1]))
        return Trace(
            token_ids=inputs["input_ids"][0],
            image_values=inputs.get("pixel_values"),
            audio_values=inputs.get("input_features"),
            top_ids=top.indices,
            top_logprobs=top.values,
            **seen,
        )

    @cached_property
    def _model(self) -> Any:
        model, report = model_class(self._config).from_pretrained(
            self.folder, dtype=torch.float32, trust_remote_code=False, weights_only=True, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):  # it would fill them at random
            raise CheckpointError(f"transformers finds no {missing[0]} in {self.folder}. Check the tensors' names.")
        return model.eval()

    def _inputs(self, case: Case) -> Any:
        processor, text, options = self._processor, case.request, dict(case.options)
        if not isinstance(text, str):
            text = processor.apply_chat_template(text, add_generation_prompt=True, tokenize=False)
            start = getattr(processor, "tokenizer", processor).bos_token
            options["add_special_tokens"] = not (start and text.startswith(start))
        if "image" in case.media:
            options["images"] = [case.items()["image"]]
        if "audio" in case.media:
            options |= {"audio": list(case.media["audio"]), "sampling_rate": case.sample_rate}
        return processor(text=[text], return_tensors="pt", **options)
