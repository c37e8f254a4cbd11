from importlib.metadata import version

import torch
import transformers
from optimum.intel import OVModelForVisualCausalLM

from benchmarks.calls import Description
from benchmarks.engines.transformers import Engine as TransformersEngine

_TYPE_NAMES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "u8": "8-bit", "u4": "4-bit"}


class Engine(TransformersEngine):
    def __init__(self, model: str, weights: str, config: dict[str, str]) -> None:
        transformers.logging.set_verbosity_error()
        self._weights = weights
        self._processor = transformers.AutoProcessor.from_pretrained(model)
        self._model = OVModelForVisualCausalLM.from_pretrained(model, device="CPU", ov_config=config)
        # Equal work: beside transformers 4.57 it puts each patch one row and column off, which changes the answers.
        encode = self._model.vision_embeddings.forward
        self._model.vision_embeddings.forward = lambda patch_position_ids, **inputs: encode(
            patch_position_ids=torch.arange(patch_position_ids.shape[1]).repeat(len(patch_position_ids), 1), **inputs
        )

    def describe(self) -> Description:
        """OpenVINO chooses its own types for the CPU, so the compiled model is asked for them."""
        read = self._model.language_model.request.get_compiled_model().get_property
        types = (read(key).get_type_name() for key in ("INFERENCE_PRECISION_HINT", "KV_CACHE_PRECISION"))
        arithmetic, cache = (_TYPE_NAMES.get(name, name) for name in types)
        return Description(
            version=f"OpenVINO {version('openvino')}, optimum-intel {version('optimum-intel')}",
            precision=arithmetic if self._weights == "float16" else f"{self._weights} weights, {arithmetic}",
            settings=f"{self._weights} files, {cache} KV cache, {read('INFERENCE_NUM_THREADS')} threads",
        )
