"""Finds and loads the compiled libraries, and mirrors the C interface of `csrc/library.cpp`."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, Structure, c_bool, c_char_p, c_float, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch  # loaded before our libraries, so that they find its OpenMP runtime and share its threads

from omnizoo.kernels.interface import Activation

INSTRUCTION_SETS = (
    "avx512_bf16",
    "avx512_vnni",
    "avx512",
    "avx_vnni",
    "avx2",
    "neon_i8mm",
    "neon_dotprod",
    "neon",
    "portable",
)
"""Best first."""

FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
ENCODINGS = {"widened": 0, "bfloat16_pairs": 1, "int8": 2, "int4": 3, "grouped": 4}
ARITHMETICS = {"float32": 0, "bfloat16": 1, "int8": 2}
ACTIVATIONS: dict[Activation | None, int] = {None: 0, "gelu": 1, "gelu_tanh": 2, "quick_gelu": 3, "relu": 4, "silu": 5}
_INVALID_ARGUMENT, _OUT_OF_MEMORY = 1, 2
_OMP_PAUSE_SOFT = 1


class Rows(Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64))


class Groups(Structure):
    _fields_ = (
        ("scales", c_void_p),
        ("minimums", c_void_p),
        ("group_scales", c_void_p),
        ("group_minimums", c_void_p),
        ("zeros", c_void_p),
        ("order", c_void_p),
        ("bits", c_int64),
        ("num_columns", c_int64),
        ("group_size", c_int64),
        ("num_groups", c_int64),
        ("groups_per_block", c_int64),
        ("num_blocks", c_int64),
        ("zero", c_int64),
        ("is_float", c_bool),
        ("rounds_inputs", c_bool),
    )


class Matrix(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("format", c_int64),
        ("num_outputs", c_int64),
        ("num_inputs", c_int64),
        ("encoding", c_int64),
        ("panel_bytes", c_int64),
        ("groups", POINTER(Groups)),
        ("parts", c_void_p),
        ("num_parts", c_int64),
        ("first_output", c_int64),
        ("input_scales", c_void_p),
    )


class Projection(Structure):
    _fields_ = (("matrix", Matrix), ("bias", c_void_p))


class Rotation(Structure):
    _fields_ = (("cos", c_void_p), ("sin", c_void_p), ("num_pairs", c_int64), ("is_interleaved", c_bool))


class Heads(Structure):
    _fields_ = (("num_heads", c_int64), ("num_kv_heads", c_int64), ("head_size", c_int64), ("arithmetic", c_int64))


class AttentionRule(Structure):
    _fields_ = (
        ("scale", c_float),
        ("soft_cap", c_float),
        ("window", c_int64),
        ("sees_ahead", c_bool),
        ("crosses", c_bool),
    )


class KvCache(Structure):
    _fields_ = (("data", c_void_p), ("format", c_int64), ("num_pages", c_int64))


class PagedBatch(Structure):
    _fields_ = (
        ("query_starts", c_void_p),
        ("lengths", c_void_p),
        ("page_table", c_void_p),
        ("slots", c_void_p),
        ("num_sequences", c_int64),
        ("num_tokens", c_int64),
        ("table_width", c_int64),
        ("state_sources", c_void_p),
        ("state_targets", c_void_p),
        ("horizons", c_void_p),
        ("window_page_table", c_void_p),
        ("window_slots", c_void_p),
        ("window_table_width", c_int64),
        ("cross_page_table", c_void_p),
        ("cross_lengths", c_void_p),
        ("cross_table_width", c_int64),
    )


class DeltaRule(Structure):
    _fields_ = (
        ("num_key_heads", c_int64),
        ("num_value_heads", c_int64),
        ("key_size", c_int64),
        ("value_size", c_int64),
        ("num_taps", c_int64),
        ("convolution", c_void_p),
        ("decay_rates", c_void_p),
        ("decay_biases", c_void_p),
        ("norm", c_void_p),
        ("norm_eps", c_float),
    )


class StateSlots(Structure):
    _fields_ = (("slots", Rows), ("num_slots", c_int64))


class Experts(Structure):
    _fields_ = (
        ("gate_up", POINTER(Projection)),
        ("down", POINTER(Projection)),
        ("num_experts", c_int64),
        ("num_taken", c_int64),
        ("activation", c_int64),
        ("renormalizes", c_bool),
        ("scales", c_void_p),
        ("max_columns", c_int64),
    )


class Block(Structure):
    _fields_ = (("kind", c_int64), ("block", c_void_p))


class Decoder(Structure):
    _fields_ = (
        ("blocks", POINTER(Block)),
        ("num_blocks", c_int64),
        ("final_norm", c_void_p),
        ("norm_eps", c_float),
        ("head", Projection),
        ("final_norm_bias", c_void_p),
        ("max_columns", c_int64),
    )


class DecoderOutputs(Structure):
    _fields_ = (("rows", c_void_p), ("num_rows", c_int64), ("hidden_states", Rows), ("logits", Rows))


class Library:
    """The operations of one instruction set. Each runs on PyTorch's number of threads, without the GIL."""

    def __init__(self, instruction_set: str) -> None:
        self.instruction_set = instruction_set
        self._library = ctypes.CDLL(str(_path_of(instruction_set)))
        self._library.omnizoo_last_error.restype = c_char_p
        self._library.omnizoo_cpu_runs.restype = c_bool

        bind, index, address = self._bind, c_int64, c_void_p
        self.pack = bind("pack", address, index, Matrix)
        self.gather = bind("gather", Matrix, address, index, address)
        self.linear = bind("linear", Rows, index, Projection, index, Rows, address)
        self.activation = bind("activation", Rows, index, index, index, address)
        self.gated_activation = bind("gated_activation", Rows, index, index, index, address)
        self.sigmoid_gate = bind("sigmoid_gate", Rows, index, index, Rows, index, address)
        self.rms_norm = bind("rms_norm", Rows, index, index, address, c_float, address)
        self.layer_norm = bind("layer_norm", Rows, index, index, address, address, c_float, address)
        self.rotate = bind("rotate", Rows, index, index, index, Rotation)
        self.attention = bind("attention", Heads, Rows, Rows, Rows, address, index, address)
        self.masked_attention = bind(
            "masked_attention", Heads, Rows, Rows, Rows, PagedBatch, KvCache, AttentionRule, address
        )
        self.write_cache = bind("write_cache", Heads, Rows, Rows, PagedBatch, KvCache)
        self.gated_delta_rule = bind("gated_delta_rule", Rows, Rows, DeltaRule, PagedBatch, StateSlots, address)
        self.mix_experts = bind("mix_experts", Rows, index, Rows, Experts, address)
        self.decode = bind("decode", Decoder, Rows, Rotation, PagedBatch, DecoderOutputs)

    def cpu_runs(self, instruction_set: str) -> bool:
        return bool(self._library.omnizoo_cpu_runs(instruction_set.encode()))

    def _bind(self, name: str, *parameters: type[Any]) -> Callable[..., None]:
        function = self._library[f"omnizoo_{name}"]
        function.argtypes = [c_int64, *(POINTER(kind) if issubclass(kind, Structure) else kind for kind in parameters)]

        def call(*arguments: object) -> None:
            status = function(torch.get_num_threads(), *arguments)
            if status == _INVALID_ARGUMENT:
                raise ValueError(self._library.omnizoo_last_error().decode())
            if status == _OUT_OF_MEMORY:
                raise MemoryError(f"the cpu kernels could not allocate working memory for {name}")

        return call


@cache
def load_library(instruction_set: str) -> Library:
    return Library(instruction_set)


def available_instruction_sets() -> list[str]:
    """The instruction sets that were built and that this CPU runs, best first."""
    built = [name for name in INSTRUCTION_SETS if _path_of(name).is_file()]
    if "portable" not in built:
        return []
    return [name for name in built if load_library("portable").cpu_runs(name)]


def release_threads() -> None:
    # Looking through PyTorch's library finds the OpenMP runtime that it uses, if it uses one.
    pytorch = ctypes.CDLL(torch._C.__file__)
    if hasattr(pytorch, "omp_pause_resource_all"):
        pytorch.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _path_of(instruction_set: str) -> Path:
    return Path(__file__).with_name(f"{instruction_set}.kernels.so")
