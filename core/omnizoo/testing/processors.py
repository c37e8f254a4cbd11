"""transformers' processors, resizing with Pillow.

Those for video, and some for pictures, exist only on torchvision, which does not import beside every torch and
rounds otherwise than Pillow. They run here as private copies of their modules, on the few functions below.
"""

import builtins
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec, module_from_spec, resolve_name, spec_from_file_location
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from PIL.Image import Resampling, fromarray
from torch import Tensor

from omnizoo.checkpoint import Files
from omnizoo.checkpoint.checkpoint import processor_settings

_ON_TORCHVISION = re.compile(r"\.(image_processing_backends|video_processing_\w+|models\.\w+\.image_processing_\w+)$")


def load_processor(folder: Path, config: Any) -> Any:
    files = Files(str(folder), folder)
    stated = (files.json(f"{name}_config.json").get("processor_class") for name in ("processor", "preprocessor"))
    whole: Any = getattr(transformers, next(filter(None, stated), ""), None)
    whole = whole or transformers.PROCESSOR_MAPPING.get(type(config), None)
    names = whole.get_attributes() if whole else []
    parts = {}
    if "image_processor" in names:
        with suppress(ImportError, ValueError):
            auto: Any = transformers.models.auto.image_processing_auto.AutoImageProcessor
            parts["image_processor"] = auto.from_pretrained(folder, backend="pil", trust_remote_code=False)
    for kind in ("image", "video"):
        name = f"{kind}_processor"
        if name in names and name not in parts and (found := _on_pillow(kind, files, whole.__name__)):
            parts[name] = found.from_pretrained(folder)
    if not parts:
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    names = [name for name in names if name != "video_processor" or name in parts]
    changes = {"get_attributes": classmethod(lambda _: names), "check_argument_for_proper_class": lambda *_: None}
    lenient: Any = type(whole.__name__, (whole,), changes)
    return lenient.from_pretrained(folder, trust_remote_code=False, **parts)


def _on_pillow(kind: str, files: Files, processor_name: str) -> Any:
    """The class that the settings name, or else the one of the same family as the processor or its pictures."""
    stated = [processor_settings(files, f"{own}_processor").get(f"{own}_processor_type") for own in (kind, "image")]
    paths = Path(transformers.__file__).parent.glob(f"models/*/{kind}_processing_*.py")
    modules = {_family(path.parent.name): path for path in paths if "_pil_" not in path.name}
    for family in (_family(name) for name in (stated[0], processor_name, stated[1]) if name):
        if path := modules.get(family):
            module = _private_copy(f"transformers.models.{path.parent.name}.{path.stem}")
            return getattr(module, module.__all__[0])
    return None


def _family(name: str) -> str:
    return re.sub(r"_|(Image|Video)?Processor(Fast|Pil)?$", "", name).lower()


@cache
def _private_copy(name: str) -> ModuleType:
    original = find_spec(name)
    spec = spec_from_file_location(f"{name}_on_pillow", original.origin if original else None)
    assert spec and spec.loader
    sys.modules[spec.name] = module = module_from_spec(spec)  # transformers' decorators look up a class's source
    vars(module).update(__builtins__=vars(builtins) | {"__import__": _import}, tvF=_FUNCTIONAL)
    spec.loader.exec_module(module)
    vars(module)["pil_torch_interpolation_mapping"] = {mode: mode for mode in Resampling}
    return module


def _import(name: str, scope: Any = None, local: Any = None, members: Sequence[str] = (), level: int = 0) -> Any:
    if name.partition(".")[0] == "torchvision":
        return _TORCHVISION
    if level and _ON_TORCHVISION.search(full := resolve_name("." * level + name, scope["__package__"])):
        return _private_copy(full)
    return builtins.__import__(name, scope, local, members, level)


def _resize(images: Tensor, size: Sequence[int], interpolation: int = Resampling.BILINEAR, **_: Any) -> Tensor:
    """Of `[..., height, width]`. Pillow treats each channel by itself."""
    planes = images.reshape(-1, *images.shape[-2:]).numpy()
    resized = np.stack([np.asarray(fromarray(plane).resize((size[1], size[0]), interpolation)) for plane in planes])
    return torch.from_numpy(resized).view(*images.shape[:-2], *size)


def _normalize(images: Tensor, mean: Any, std: Any, **_: Any) -> Tensor:
    centre, spread = (torch.as_tensor(values, dtype=images.dtype).view(-1, 1, 1) for values in (mean, std))
    return (images - centre) / spread


def _pad(images: Tensor, padding: Sequence[int], fill: float | None = 0, padding_mode: str = "constant") -> Tensor:
    left, top, right, bottom = padding
    return torch.nn.functional.pad(images, (left, right, top, bottom), padding_mode, fill)


_FUNCTIONAL = SimpleNamespace(
    InterpolationMode=Resampling,
    resize=_resize,
    normalize=_normalize,
    pad=_pad,
    crop=lambda images, top, left, height, width: images[..., top : top + height, left : left + width],
    grayscale_to_rgb=lambda images: images,  # a case's media are RGB
)
_TORCHVISION = SimpleNamespace(functional=_FUNCTIONAL, InterpolationMode=Resampling)
vars(_TORCHVISION).update(transforms=_TORCHVISION, v2=_TORCHVISION)
