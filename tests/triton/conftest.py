"""The kernels run on a GPU if there is one, and otherwise in Triton's interpreter."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F

from omnizoo.kernels import DeltaRule

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Without the package, this folder would pass for it.
collect_ignore_glob = [] if (spec := find_spec("triton")) and spec.origin else ["test_*.py"]

# The largest error, as a share of the largest value: a few roundings to the type.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Trial:
    """The back end with a GPU's tiles, beside `reference` in float32 on the CPU."""

    def __init__(self, dtype):
        from omnizoo.kernels.reference import ReferenceKernels
        from omnizoo.kernels.triton import TritonKernels
        from omnizoo.kernels.triton.tiling import Tiling

        self.dtype, self.device = dtype, DEVICE
        self.tiling = Tiling()
        if DEVICE == "cpu":
            self.tiling.busy_programs = 24  # still splits, without hundreds of programs to interpret
        self.kernels = TritonKernels(DEVICE, dtype, self.tiling)
        self.reference = ReferenceKernels()
        self.reseed()

    def reseed(self):
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *shape):
        """Float32 values that the type holds exactly."""
        return torch.randn(shape, generator=self._generator).to(self.dtype).float()

    def put(self, x):
        """A copy for the back end, with the same strides, and NaN in the gaps."""
        extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        memory = torch.full((max(extent, 0),), torch.nan, dtype=self.dtype, device=DEVICE)
        return memory.as_strided(x.shape, x.stride()).copy_(x)

    def placed(self, record):
        """With its tensors on the device, in the types that they have."""
        return replace(record, **{name: x.to(DEVICE) for name, x in vars(record).items() if torch.is_tensor(x)})

    def padded(self, batch):
        """Placed as a graph has a step with prompts: two sequences feed no token, and five tokens belong to none."""

        def grown(name, x):
            if name == "query_starts":
                return torch.cat([x, x[-1].repeat(2)])
            if name.endswith("page_table"):  # a page far outside the cache
                return F.pad(x, (0, 0, 0, 2), value=1 << 30) if x.numel() else x
            count = 2 if name.endswith(("lengths", "sources")) else 5
            return F.pad(x, (0, count), value=0 if name.endswith(("lengths", "horizons")) else -1)

        return self.placed(replace(batch, **{name: grown(name, x) for name, x in vars(batch).items() if x is not None}))

    def with_padding(self, x):
        """Those five tokens may hold anything."""
        return self.put(torch.cat([x, torch.full((5, *x.shape[1:]), torch.nan)]))

    def delta_rule(self, key_heads, heads, key_size, value_size, taps):
        return DeltaRule(
            num_key_heads=key_heads, num_value_heads=heads, key_size=key_size, value_size=value_size,
            convolution=self.random(taps, 2 * key_heads * key_size + heads * value_size) / 2,
            decay_rates=self.random(heads).exp() / 8, decay_biases=self.random(heads),
            norm=1 + self.random(value_size) / 4, norm_eps=1e-4,
        )  # fmt: skip

    def check(self, got, wanted):
        assert got.dtype == self.dtype
        limit = TOLERANCES[self.dtype] * wanted.abs().max().item()
        torch.testing.assert_close(got.float().cpu(), wanted, rtol=0, atol=limit)


@pytest.fixture(params=["float32", "float16", "bfloat16"] if DEVICE == "cuda" else ["float32", "float16"])
def trial(request):
    return Trial(getattr(torch, request.param))


@pytest.fixture
def exact():
    """In float32 alone, for what does not depend on the type."""
    return Trial(torch.float32)
