"""Where a GPU's time goes: a table of kernels, with the wall's time beside the device's."""

import time
from collections import Counter
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_MOST_ROWS = 24


def kernel_table(title: str, run: Callable[[], object], less: Callable[[], object] | None = None, per: int = 1) -> str:
    """What `run` takes beyond `less`, divided by `per`."""
    wall, times, counts = _profiled(run)
    if less:
        less_wall, less_times, less_counts = _profiled(less)
        wall, times, counts = wall - less_wall, times - less_times, counts - less_counts
    device = times.total()
    lines = [
        f"{title}: {wall / per:,.0f} us on the wall while profiled, {device / per:,.0f} us in "
        f"{counts.total() / per:,.0f} kernels and copies",
        f"{'us':>10} {'share':>6} {'calls':>7} {'us each':>9}",
    ]
    for name, spent in times.most_common(_MOST_ROWS):
        if calls := counts[name]:
            short = name.removeprefix("void ").replace("at::native::", "").replace("(anonymous namespace)::", "")[:110]
            lines.append(f"{spent / per:10.1f} {spent / device:6.1%} {calls / per:7.1f} {spent / calls:9.1f}  {short}")
    return "\n".join(lines) + "\n"


def _profiled(run: Callable[[], object]) -> tuple[float, Counter[str], Counter[str]]:
    """Microseconds in all, and each kernel's microseconds and calls. A rehearsal finds no kernels."""
    has_gpu = torch.cuda.is_available()
    with profile(activities=[ProfilerActivity.CUDA if has_gpu else ProfilerActivity.CPU]) as profiler:
        start = time.perf_counter()
        run()
        if has_gpu:
            torch.cuda.synchronize()
        wall = (time.perf_counter() - start) * 1e6
    times, counts, busy_until = Counter[str](), Counter[str](), 0.0
    kernels = (event for event in profiler.events() if event.device_type == DeviceType.CUDA)
    for kernel in sorted(kernels, key=lambda kernel: kernel.time_range.end):
        # One that is launched early waits for the one before it, and that time is not its own.
        times[kernel.name] += kernel.time_range.end - max(kernel.time_range.start, busy_until)
        counts[kernel.name] += 1
        busy_until = kernel.time_range.end
    return wall, times, counts
