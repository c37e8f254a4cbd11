"""Running a request through transformers' own classes, and noting each stage. A checkpoint's code is never run."""

import copy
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
from omnizoo.testing.folders import local_folder
from omnizoo.testing.processors import load_processor
from omnizoo.testing.sketches import Values, sketch
from omnizoo.testing.traces import Case, Trace, read_case
from omnizoo.types import CheckpointError, InputError

_STEPS = 4
_LIKELIEST = 20
_VALUES = {"image": "pixel_values", "video": "pixel_values_videos", "audio": "input_features"}


def read_config(folder: Path) -> Any:
    stated = open_files(str(folder), "config.json").json("config.json")
    if (model_type := stated.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"transformers {transformers.__version__} has no model of type {model_type!r}, and code that comes with a "
            "checkpoint is never run. Upgrade transformers, or write a pack from the authors' outputs."
        )
    config_class = transformers.CONFIG_MAPPING[stated["model_type"]]
    if "text_config" in config_class.sub_configs and "text_config" not in stated and "hidden_size" in stated:
        # Older configs have the decoder's keys at the top, where some classes pass over them without a word.
        text = {key: value for key, value in stated.items() if key != "model_type" and not key.endswith("_config")}
        outer = {key: value for key, value in stated.items() if not key.startswith("rope_")}
        return config_class.from_dict(copy.deepcopy(outer | {"text_config": text}))
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def model_class(config: Any) -> Any:
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:  # where models that hear are listed
        return transformers.AutoModelForSeq2SeqLM
    if config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return transformers.AutoModelForSpeechSeq2Seq
    return transformers.AutoModelForCausalLM


class Reference:
    """A checkpoint in transformers, on the CPU, in float32."""

    def __init__(self, folder: str | os.PathLike[str], processor: Any = None) -> None:
        self._files = open_files(str(local_folder(folder)), "config.json")
        self.folder = self._files.folder
        self._config = read_config(self.folder)
        if self._config.is_encoder_decoder:
            raise CheckpointError(f"{folder} is an encoder-decoder model. Only decoder-only ones can be compared.")
        try:
            self._processor = processor or load_processor(self.folder, self._config)
        except (ImportError, OSError, TypeError, ValueError) as error:  # TypeError: it cannot do without video
            raise CheckpointError(
                f"transformers cannot load the processor of {folder}. Build it, and pass it as processor; "
                f"or, if tokenizer.json is missing, call write_stand_in_tokenizer. {error}"
            ) from error

    def case(self, request: Any, options: Mapping[str, Any] | None) -> Case:
        extractor = getattr(self._processor, "feature_extractor", None)
        return read_case(request, getattr(extractor, "sampling_rate", None), options)

    def trace(self, case: Case) -> Trace:
        inputs, decoder = self._inputs(case), self._model.get_decoder()
        seen: dict[str, Any] = {}
        stream: dict[int, Tensor] = {}
        layers = list(getattr(decoder, "layers", ()))

        def note_embeddings(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            given = keywords.get("inputs_embeds")
            rows = self._model.get_input_embeddings()(inputs["input_ids"]) if given is None else given
            seen.setdefault("embedding_sketch", sketch(rows[0]))
            if keywords.get("logits_to_keep"):  # or the last layers may run on the last token alone
                keywords["logits_to_keep"] = 0

        # A layer's output is taken where the next one starts, as features may be added in between.
        def note_input(layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            stream.setdefault(layers.index(layer), sketch(arguments[0] if arguments else keywords["hidden_states"]))

        def note_output(_: Any, arguments: tuple[Any, ...], output: Any) -> None:
            stream.setdefault(len(layers), sketch(output[0] if isinstance(output, tuple) else output))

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
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(note_input, with_kwargs=True))
            if layers:
                hooks.enter_context(layers[-1].register_forward_hook(note_output))
            logits = torch.cat(self._model.generate(**inputs).logits)
        if {rows.shape[:-1] for rows in stream.values()} == {inputs["input_ids"].shape}:
            seen["stream_sketches"] = torch.cat(list(stream.values()))
        top = logits.log_softmax(-1).topk(min(_LIKELIEST, logits.shape[-1]))
        return Trace(
            token_ids=inputs["input_ids"][0],
            values={kind: Values.of(inputs[key]) for kind, key in _VALUES.items() if inputs.get(key) is not None},
            top_ids=top.indices,
            top_logprobs=top.values,
            **seen,
        )

    @cached_property
    def _model(self) -> Any:
        model, report = model_class(self._config).from_pretrained(
            self.folder,
            config=self._config,
            dtype=torch.float32,
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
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
        if "video" in case.media:
            if getattr(processor, "video_processor", None) is None:
                raise InputError("transformers' processor for this model takes no video. Leave it out.")
            metadata = [dict(timing) for timing in case.video_metadata]
            options |= {"videos": list(case.media["video"]), "video_metadata": metadata, "do_sample_frames": False}
        if "audio" in case.media:
            options |= {"audio": list(case.media["audio"]), "sampling_rate": case.sample_rate}
        return processor(text=[text], return_tensors="pt", **options)
