// The one multiplication loop, shared by linear layers and attention: a few staged rows times one panel.
//
// Every sum runs through the inputs in order, in its own lane. So its value depends neither on the tile's shape nor
// on the other rows.
#pragma once

#include <array>
#include <type_traits>

#include "panel.h"
#include "rows.h"

namespace omnizoo {

// Inputs summed in registers before the sum is added to memory. This much of a panel stays in the first-level cache.
constexpr Index kBlockDepth = 256;
// Constant, so that a tile needs one address register; an odd number of cache lines, so that rows do not collide.
constexpr Index kStagedStride = kBlockDepth + kCacheLine / sizeof(float);

// The left side of a product, stored [block of inputs][row][kStagedStride].
struct StagedRows {
  float* data;
  Index num_rows;

  static Index size(Index num_rows, Index depth) { return ceil_div(depth, kBlockDepth) * num_rows * kStagedStride; }

  // `input` is the first of a block.
  float* at(Index row, Index input) const { return data + (input / kBlockDepth * num_rows + row) * kStagedStride; }

  template <class LazyRow>
  void write(Index row, Index depth, LazyRow values) const {
    for (Index input = 0; input < depth; input += kBlockDepth) {
      const auto block = [&](Index start, Index count) { return values(input + start, count); };
      write_row(at(row, input), std::min(kBlockDepth, depth - input), block);
    }
  }
};

// Memory to prefetch during a product, `step` bytes further for each input.
struct Lookahead {
  const void* start = nullptr;
  Index step = 0;
};

template <class Weight>
struct TileProduct {
  const float* rows;  // staged
  const Weight* panel;
  Index depth;  // at most kBlockDepth
  Rows sums;
  bool adds_to_sums;
  Lookahead lookahead = {};
};

// Sums fill three quarters of the registers, leaving the rest for weights and one input.
constexpr Index kTileSums = kRegisters * 3 / 4;
constexpr Index kTileRows = kLanes == 16 ? 12 : 6;

// Short tiles are wider, since it takes many independent sums to hide the latency of a multiply-add.
constexpr Index tile_vectors(Index num_rows) {
  Index num_vectors = kPanelWidth / kLanes;
  while (num_rows * num_vectors > kTileSums) num_vectors /= 2;
  return num_vectors;
}

template <class Weight, Index NumRows, Index NumVectors>
ALWAYS_INLINE void multiply_columns(const TileProduct<Weight>& product, Index column) {
  Floats sums[NumRows][NumVectors] = {};
  const float* inputs = product.rows;
  const Weight* panel = product.panel + column;
  const char* upcoming = static_cast<const char*>(product.lookahead.start);
  const Index step = product.lookahead.step;

#pragma GCC unroll 2
  for (const float* end = inputs + product.depth; inputs != end; ++inputs, panel += kPanelWidth, upcoming += step) {
    prefetch(upcoming);
    Floats weights[NumVectors];
    if constexpr (NumVectors == 1) {
      weights[0] = load(panel);
    } else {
      UNROLLED for (Index v = 0; v < NumVectors; v += 2) load_pair(panel + v * kLanes, weights[v], weights[v + 1]);
    }
    UNROLLED for (Index row = 0; row < NumRows; ++row) {
      const Floats input = splat(inputs[row * kStagedStride]);
      UNROLLED for (Index v = 0; v < NumVectors; ++v) sums[row][v] = mul_add(input, weights[v], sums[row][v]);
    }
  }

  const Rows to = product.sums.from_column(column);
  if (product.adds_to_sums) {
    UNROLLED for (Index row = 0; row < NumRows; ++row) {
      UNROLLED for (Index v = 0; v < NumVectors; ++v) sums[row][v] += load(to[row] + v * kLanes);
    }
  }
  UNROLLED for (Index row = 0; row < NumRows; ++row) {
    UNROLLED for (Index v = 0; v < NumVectors; ++v) store(to[row] + v * kLanes, sums[row][v]);
  }
}

template <class Weight, Index NumRows>
void multiply_rows(const TileProduct<Weight>& product, Index num_columns) {
  constexpr Index kVectors = tile_vectors(NumRows);
  for (Index column = 0; column < num_columns; column += kVectors * kLanes) {
    // Heads of 72 or 80 channels end in a sliver of a panel.
    if constexpr (std::is_same_v<Weight, float>) {
      if (num_columns - column <= kLanes) return multiply_columns<Weight, NumRows, 1>(product, column);
    }
    multiply_columns<Weight, NumRows, kVectors>(product, column);
  }
}

template <class Weight, size_t... Row>
constexpr auto tile_table(std::index_sequence<Row...>) {
  return std::array{&multiply_rows<Weight, Row + 1>...};
}

// Computes at least the first `num_columns` columns of the panel, for 1 to kTileRows rows.
template <class Weight>
ALWAYS_INLINE void multiply_tile(const TileProduct<Weight>& product, Index num_rows, Index num_columns = kPanelWidth) {
  static constexpr auto kByRows = tile_table<Weight>(std::make_index_sequence<kTileRows>{});
  kByRows[num_rows - 1](product, num_columns);
}

// Cuts a range into the fewest parts of at most `limit`, evenly, so that no part is left inefficiently small.
class Partition {
 public:
  Partition(Index total, Index limit)
      : num_parts(ceil_div(total, limit)),
        small_size_(total / std::max<Index>(num_parts, 1)),
        num_large_(total - small_size_ * num_parts) {}

  Index start(Index part) const { return part * small_size_ + std::min(part, num_large_); }
  Index size(Index part) const { return small_size_ + (part < num_large_); }

  const Index num_parts;

 private:
  const Index small_size_;
  const Index num_large_;
};

}  // namespace omnizoo
