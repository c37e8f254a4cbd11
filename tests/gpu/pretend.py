"""A pretended GPU. Its tensors hold real values on the CPU, but follow CUDA's rules, and their traffic is counted.

PyTorch's own fake tensors have no values, so an engine could not choose a token with them.
"""

import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from omnizoo.engine import encoding, graphs
from omnizoo.engine.preparation import Preparation
from omnizoo.engine.thread import EngineThread
from omnizoo.kernels import Kernels
from omnizoo.kernels.reference import ReferenceKernels
from omnizoo.model import backends
from omnizoo.model.encoder import encode_pieces

DEVICE = torch.device("cuda:1")  # not the one that a new thread starts on
_READS = {"tolist", "item", "__bool__", "__int__", "__float__", "__index__", "equal", "nonzero", "unique"}


class OnDevice(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda, is_cpu = DEVICE, True, False


class _Rules(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        was_there = is_there = any(isinstance(tensor, OnDevice) for tensor in tensors)
        is_pinned = kwargs.pop("pin_memory", None)
        target = "cpu" if name == "cpu" else kwargs.get("device")
        if name == "to" and len(args) > 1 and isinstance(args[1], str | torch.device):
            target, args = args[1], (args[0], self.gpu.home_of(args[1]), *args[2:])
        if kwargs.get("device") is not None:
            kwargs["device"] = self.gpu.home_of(kwargs["device"])
        if target is not None:
            is_there = torch.device(target).type == "cuda"
            assert not is_there or torch.device(target) == DEVICE, f"{name} on {target}"
        elif name == "numpy" and was_there:
            assert kwargs.get("force"), "NumPy cannot read a GPU's tensor"
        elif was_there and any(not isinstance(tensor, OnDevice) and tensor.dim() for tensor in tensors):
            assert name in ("copy_", "__setitem__", "__getitem__"), f"{name} mixes devices"
            assert isinstance(args[0], OnDevice), f"{name} on the host with a GPU's tensor"
            self.gpu.count("uploads", "waits")
        if was_there and (name in _READS or name == "numpy" or not (is_there or kwargs.get("non_blocking"))):
            self.gpu.count("waits")
        if is_there and (name in ("tensor", "as_tensor", "new_tensor") or (name == "to" and not was_there)):
            self.gpu.count("uploads", *([] if kwargs.get("non_blocking") else ["waits"]))
        # Operations without values are written in Python, and would believe the pretended device.
        hollow = [tensor for tensor in tensors if isinstance(tensor, OnDevice)] if self.gpu.is_hollow else []
        for tensor in hollow:
            tensor.__class__ = Tensor
        result = function(*args, **kwargs)
        for tensor in hollow:
            tensor.__class__ = OnDevice
        if is_pinned:
            result.untyped_storage().is_pinned_here = True
        if is_there != was_there and any(result is tensor for tensor in tensors):
            result = result.clone()
        for leaf in tree_leaves(result) if is_there else ():
            if isinstance(leaf, Tensor):
                leaf.__class__ = OnDevice
        return result


class _Kernels(ReferenceKernels):
    """The reference, with what the Triton back end promises: padding is ignored, and nothing is read back."""

    name = "triton"

    def __init__(self, gpu, dtype):
        super().__init__(DEVICE, dtype)
        self.gpu = gpu

    def pack_quantized(self, parts):
        """Widened, since the reference reads values back to unpack them."""
        assert not any(
            t.is_cuda for part in parts for t in ([part] if isinstance(part, Tensor) else part.tensors().values())
        )
        return Kernels.pack_quantized(self, parts)

    def linear(self, x, *args, **kwargs):
        assert self.gpu.thread.current == DEVICE, "a kernel was launched on another GPU"
        self.gpu.before_product(x)
        return super().linear(x, *args, **kwargs)

    def paged_attention(self, queries, keys, values, batch, cache):
        return self._attend_without_padding(super().paged_attention, queries, keys, values, batch, cache)

    def masked_attention(self, queries, keys, values, batch, cache, rule):
        return self._attend_without_padding(super().masked_attention, queries, keys, values, batch, cache, rule)

    def write_cache(self, keys, values, slots, cache):
        assert all(t.is_cuda for t in (keys, values, slots, cache))
        if not self.gpu.is_hollow:
            super().write_cache(keys, values, slots, cache)

    def gated_delta_rule(self, x, gates, rule, batch, states):
        assert all(t.is_cuda for t in (x, gates, states, *vars(rule).values()) if isinstance(t, Tensor))
        if self.gpu.is_hollow:
            return x.new_empty(len(x), x.shape[1] - rule.num_channels)
        with self._as_one_launch():
            sources, targets = set(batch.state_sources.tolist()), set(batch.state_targets.tolist())
            assert sources & targets <= {-1}, "programs run at once, so none may write a slot that another reads"
            result = x.new_full((len(x), x.shape[1] - rule.num_channels), torch.nan)
            if count := len((batch := _without_padding(batch)).slots):
                result[:count] = super().gated_delta_rule(x[:count], gates[:count], rule, batch, states)
            return result

    def mix_experts(self, x, scores, experts):
        if self.gpu.is_hollow:
            return x.new_empty(x.shape)
        with self._as_one_launch():
            return super().mix_experts(x, scores, experts)

    @contextmanager
    def _as_one_launch(self):
        """The reference reads values back where a kernel would not."""
        traffic = self.gpu.traffic.copy()
        yield
        self.gpu.traffic = traffic

    def _attend_without_padding(self, attend, queries, keys, values, batch, *others):
        assert all(
            t is None or (t.is_cuda and t.is_contiguous() and t.dtype == torch.int32) for t in vars(batch).values()
        )
        result = queries.new_full(queries.shape, torch.nan).flatten(1)
        if self.gpu.is_hollow:
            return result
        with self._as_one_launch():
            if count := len((batch := _without_padding(batch)).slots):
                heads = (None if t is None else t[:count] for t in (queries, keys, values))
                result[:count] = attend(*heads, batch, *others)
        return result


def _without_padding(batch):
    count, tokens = int((batch.lengths > 0).sum()), int((batch.slots >= 0).sum())
    only_decodes, fed = len(batch.lengths) == len(batch.slots), batch.query_starts.diff()
    assert (fed == 1).all() if only_decodes else fed[:count].all() and not fed[count:].any()
    assert batch.query_starts[count] == tokens, "padding must have neither length nor slot"
    assert all(t is None or (t[tokens:] < 0).all() for t in (batch.window_slots, batch.state_targets))
    assert batch.cross_lengths is None or not batch.cross_lengths[count:].any()
    by_sequence = ("lengths", "page_table", "window_page_table", "cross_page_table", "cross_lengths", "state_sources")
    stops = {"query_starts": count + 1, **dict.fromkeys(by_sequence, count)}
    return replace(batch, **{name: t[: stops.get(name, tokens)] for name, t in vars(batch).items() if t is not None})


class _Thread(threading.local):
    current = torch.device("cuda:0")


class PretendedGpu:
    def __init__(self, is_hollow=False):
        """A hollow one has tensors without values, so that an engine of any size starts at once and cannot answer."""
        self.is_hollow = is_hollow
        self.traffic = Counter()
        self.replayed = []
        """Of each graph that ran: its batch size if it only decodes, or else its tokens and rows."""
        self.memory = 8 << 30
        self.peak_bytes = 0
        """What every measurement of working memory finds."""
        self.before_product = lambda x: None
        self.thread = _Thread()

    def home_of(self, device):
        return "meta" if self.is_hollow and torch.device(device).type != "cpu" else "cpu"

    def count(self, *events):
        self.traffic.update(events)

    @contextmanager
    def installed(self, patch):
        event = SimpleNamespace(synchronize=lambda: self.count("waits"))
        answers = {
            "is_available": lambda: True,
            "device_count": lambda: 2,
            "current_device": lambda: DEVICE.index,
            "device": self._made_current,
            "current_stream": lambda device=None: SimpleNamespace(record_event=lambda: event),
            "mem_get_info": lambda device: (self.memory, self.memory),
            "reset_peak_memory_stats": lambda device: None,
            "memory_allocated": lambda device: 0,
            "max_memory_allocated": lambda device: self.peak_bytes,
        }
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, answer)
        patch.setattr(backends, "_triton_kernels", lambda precision: _Kernels(self, precision.activations))
        patch.setattr(graphs, "Recorder", lambda: SimpleNamespace(capture=self._captured))
        patch.setattr(EngineThread, "_serve", self._by_the_rules(EngineThread._serve))
        patch.setattr(encoding, "encode_pieces", self._encode_without_waiting)
        patch.setattr(Preparation, "_prepare", self._by_the_rules(Preparation._prepare))
        with _Rules(self):
            yield self

    def _encode_without_waiting(self, encoder, pieces, kernels):
        if kernels.device != DEVICE:
            return encode_pieces(encoder, pieces, kernels)
        assert all(hasattr(p.values.untyped_storage(), "is_pinned_here") or p.values.nbytes > 32 << 20 for p in pieces)
        waits, outputs = self.traffic["waits"], encode_pieces(encoder, pieces, kernels)
        assert self.traffic["waits"] == waits, "the encoder waits for the device"
        return outputs

    def _by_the_rules(self, method):
        """The rules hold only on the thread that took them up."""

        def run(*arguments):
            with _Rules(self):
                return method(*arguments)

        return run

    @contextmanager
    def _made_current(self, device):
        before, self.thread.current = self.thread.current, device
        try:
            yield
        finally:
            self.thread.current = before

    def _captured(self, function):
        traffic = self.traffic.copy()
        function()
        assert self.traffic == traffic, "a graph can neither upload nor wait"

        def replay():
            self.replayed.append(shape.rows if (shape := function.args[0]).only_decodes else tuple(shape))
            function()

        return replay
