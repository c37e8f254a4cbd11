"""The prefixes under which transformers has kept the same tensors: in files, in memory and so in adapters."""

from itertools import product

from omnizoo.plugin.decoder import DecoderNames

_BODIES = ("model", "model.language_model", "language_model.model")
_HEADS = ("lm_head", "language_model.lm_head")


def usual_aliases(decoder: DecoderNames, *modules: str) -> dict[str, str]:
    """`Family.aliases` for a decoder and the `modules` beside it, such as a tower and a projector."""
    names = dict.fromkeys(_HEADS, decoder.head)
    for body, name in product(_BODIES, (decoder.embedding, decoder.layers, decoder.final_norm)):
        names[f"{body}.{name.rpartition('.')[2]}"] = name
    for outer, name, inner in product(("", "model."), modules, ("", ".vision_model")):
        names[outer + name.removeprefix("model.").removesuffix(".vision_model") + inner] = name
    return {f"{alias}.": f"{name}." for alias, name in names.items()}
