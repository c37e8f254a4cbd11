"""The best figures that a machine's measured rates allow for the benchmark's model."""

from benchmarks.workloads import BATCH_SIZE, DECODE, FIRST_TOKEN, LARGE_IMAGE, MANY_IMAGES, MANY_TEXTS, Figures

# All in billions, like the rates.
_TILE_OPERATIONS = 215  # the tower's linear layers 174, its attention 39, the patch embedding and connector 2
_LAYER_WEIGHTS, _HEAD_WEIGHTS = 0.1062, 0.0284


def bounds(gemm_rate: float, bandwidth: float, bytes_per_weight: int) -> Figures:
    """Every operation runs at the GEMM rate, and a decode step also has to read each weight once."""
    weights = _LAYER_WEIGHTS + _HEAD_WEIGHTS

    def prefill(tiles: int, tokens: int) -> float:
        return (tiles * _TILE_OPERATIONS + 2 * tokens * _LAYER_WEIGHTS) / gemm_rate

    def step(requests: int) -> float:
        return max(weights * bytes_per_weight / bandwidth, 2 * requests * weights / gemm_rate)

    return {
        FIRST_TOKEN: prefill(1, 81),
        DECODE: 1 / step(1),
        MANY_IMAGES: BATCH_SIZE * prefill(1, 81) + 63 * step(BATCH_SIZE),
        LARGE_IMAGE: prefill(5, 347),
        MANY_TEXTS: BATCH_SIZE * 128 / (BATCH_SIZE * prefill(0, 32) + 127 * step(BATCH_SIZE)),
    }
