"""Phi-3-vision and Phi-3.5-vision: a picture as a grid of crops and an overview, each seen by CLIP."""

import re
from functools import partial

from omnizoo.plugin import (
    Checkpoint,
    DecoderNames,
    DecoderSpec,
    Family,
    InputError,
    Item,
    Message,
    PluginInfo,
    PromptFormat,
    Request,
    hookimpl,
)
from omnizoo_phi3v.encoder import PREFIX, TileEncoder, read_tower
from omnizoo_phi3v.images import Images

_NAMES = DecoderNames(qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",))


class PhiFormat(PromptFormat):
    def arrange(self, request: Request) -> Request:
        # The authors size each place by its tag's number, but fill the places in the pictures' order.
        numbers = [int(number) for number in re.findall(r"<\|image_(\d{1,9})\|>", request.prompt or "")]
        rows = [item.layout.num_rows for item in request.items]
        if sorted(numbers) == list(range(1, len(rows) + 1)) and [rows[number - 1] for number in numbers] != rows:
            raise InputError(
                f"The image tags come in the order {numbers}, but tags do not reorder pictures, and these differ in "
                "size. Number the tags from left to right, and pass the pictures in that order."
            )
        return request

    def content(self, message: Message, request: Request) -> str:
        """The model was trained with pictures before the text."""
        texts = [part for part in message.parts if not isinstance(part, Item)]
        return self.part_separator.join([*(item.placeholder for item in message.items), *texts])


@hookimpl
def omnizoo_plugin() -> PluginInfo:
    return PluginInfo(contract=(1, 1), models=("Phi-3-vision", "Phi-3.5-vision"))


@hookimpl
def omnizoo_family(checkpoint: Checkpoint) -> Family | None:
    if checkpoint.model_type != "phi3_v":
        return None
    config = checkpoint.config
    decoder = DecoderSpec.from_config({"rms_norm_eps": 1e-5, **config}, names=_NAMES)
    tower, unused = read_tower(checkpoint)
    # The authors' code holds the token embedding under two names, and a fine-tune may store either or both.
    twin, embedding_stored = f"{PREFIX}.wte.", f"{_NAMES.embedding}.weight" in checkpoint.tensor_shapes
    return Family(
        name="Phi-3.5-vision" if "resid_pdrop" in config else "Phi-3-vision",
        decoder=decoder,
        modalities=[Images(checkpoint, partial(TileEncoder, tower, decoder.hidden_size))],
        prompt_format=PhiFormat(checkpoint),
        stop_tokens=("<|end|>", "<|endoftext|>"),
        aliases={} if embedding_stored else {twin: f"{_NAMES.embedding}."},
        unused_tensors=(*unused, f"{twin}*"),
    )
