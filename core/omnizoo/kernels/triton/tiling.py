"""How work is cut into programs. On a GPU a length selects among a few tiles at most, since each is compiled apart."""

from typing import NamedTuple

import torch


class Tile(NamedTuple):
    rows: int
    columns: int
    """Keys per turn of attention's loop, a product's outputs, or the values of a delta net's head."""
    depth: int = 0
    """A product's inputs per turn, or the fewest keys that are worth a split of attention."""
    warps: int = 4
    stages: int = 2
    registers: int | None = None
    """The most for each thread of attention, so that more programs share a multiprocessor."""


def power_of_two(size: int) -> int:
    """The smallest that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()


def count_tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def padded_side(size: int) -> int:
    """Of a plain matrix. cuBLAS's fast kernels need multiples of 8, which are worth the memory only of a long side."""
    return size + -size % 8 if size > 512 else size


def dot_side(size: int, most: int = 1 << 30) -> int:
    """A side of a tile that `tl.dot` accepts."""
    return min(max(16, power_of_two(size)), most)


def _for_wide_heads(rows: int, dtype: torch.dtype) -> Tile:
    """Few enough keys that they fit in shared memory, and enough warps that the sums fit in registers."""
    return Tile(rows, 16 if dtype.itemsize > 2 else 32, warps=8)


class Tiling:
    """For a GPU."""

    busy_programs = 512
    """Attention splits its keys until it has about this many programs: a few for each multiprocessor."""
    chains = True
    """Whether a step's kernels are launched while those before them run, so that no time passes between them."""
    prefetched_bytes = 8 << 20
    """Of its weights, which a chained product asks into the L2 cache while it waits."""

    def rows(self, count: int, width: int) -> int:
        """Rows per program, for kernels that only stream through memory."""
        return max(1, 1024 // width)

    def window_attention(self, longest: int, head_size: int, dtype: torch.dtype) -> Tile:
        if dtype.itemsize > 2 or head_size > 128:
            return Tile(32, 32)
        if longest <= 64:
            return Tile(64, 64)
        return Tile(128, 64, warps=8, stages=3, registers=128 if head_size <= 80 else None)

    def prefill(self, rows: int, sequences: int, head_size: int, dtype: torch.dtype) -> Tile:
        if head_size > 256:
            return _for_wide_heads(16, dtype)
        if dtype.itemsize > 2 or head_size > 128:
            return Tile(32, 32, 256)
        # Where most sequences decode, or the step is short, tall tiles would be mostly empty, or too few.
        return Tile(128, 64, 256, warps=8, stages=3) if rows > 8192 + 128 * sequences else Tile(64, 64, 256, stages=3)

    def decode(self, group: int, head_size: int, dtype: torch.dtype) -> Tile:
        if head_size > 256:
            return _for_wide_heads(dot_side(group), dtype)
        if dtype.itemsize > 2 or head_size > 128:
            return Tile(dot_side(group), 32, stages=3)
        return Tile(dot_side(group), 64, stages=5)  # two buffers for keys and values, and two for their pages

    def dense(self, outputs: int, inputs: int, dtype: torch.dtype) -> Tile | None:
        """For a single token's product. None leaves it to cuBLAS."""
        if dtype.itemsize > 2:
            return None
        return Tile(1, 4, 2048, warps=8) if inputs > 4096 > 2 * outputs else Tile(1, 4, dot_side(inputs, 1024))

    def product(self, tokens: int, outputs: int, inputs: int, dtype: torch.dtype) -> Tile:
        if dtype.itemsize > 2:
            return Tile(16, 64, 64)
        if tokens <= 16:  # bound by reading the weights: narrow tiles give every multiprocessor some
            return Tile(16, 64, 128, stages=4) if outputs >= 8192 else Tile(16, 16, 256, warps=2, stages=5)
        return Tile(64, 32, 128, stages=4) if tokens <= 128 else Tile(128, 128, 64, warps=8, stages=3)

    def experts(self, pairs: int, experts: int, outputs: int, inputs: int, itemsize: int) -> Tile:
        """`itemsize` is the larger of the tokens' and the weights'."""
        if itemsize > 2:
            return Tile(16, 32, 32)
        return Tile(16, 32, 128, stages=4) if pairs <= 16 * experts else Tile(64, 64, 64, stages=3)

    def delta_rule(self, tokens: int, value_size: int, dtype: torch.dtype) -> Tile:
        """The rows are a chunk, whose system is inverted in float32 at a cost that grows with their cube."""
        return Tile(16, 16, stages=1) if dtype.itemsize > 2 else Tile(32, dot_side(value_size, 32))


class InterpreterTiling(Tiling):
    """The interpreter pays for each operation of each program, and compiles nothing: tiles are large, and fit."""

    busy_programs = 1

    def rows(self, count: int, width: int) -> int:
        return min(power_of_two(count), max(1, (1 << 17) // width))

    def window_attention(self, longest: int, head_size: int, dtype: torch.dtype) -> Tile:
        return Tile(dot_side(longest, 512), dot_side(longest, 512))

    def prefill(self, rows: int, sequences: int, head_size: int, dtype: torch.dtype) -> Tile:
        return Tile(dot_side(rows + 1, 512), 512)

    def decode(self, group: int, head_size: int, dtype: torch.dtype) -> Tile:
        return Tile(dot_side(group), 1024)

    def dense(self, outputs: int, inputs: int, dtype: torch.dtype) -> Tile | None:
        return None

    def product(self, tokens: int, outputs: int, inputs: int, dtype: torch.dtype) -> Tile:
        return Tile(dot_side(tokens, 512), dot_side(outputs, 1024), dot_side(inputs, 256))

    def experts(self, pairs: int, experts: int, outputs: int, inputs: int, itemsize: int) -> Tile:
        return Tile(dot_side(pairs + 1, 512), dot_side(outputs, 1024), dot_side(inputs, 256))

    def delta_rule(self, tokens: int, value_size: int, dtype: torch.dtype) -> Tile:
        return Tile(dot_side(tokens + 1, 128), dot_side(value_size))
