// The layout of the right side of every product.
//
// A matrix of [outputs][inputs] is cut into panels of kPanelWidth outputs, the last padded with zeros. A panel is
// stored [input][output], so a product reads it from front to back. Vectors of outputs are stored in pairs; how a pair
// is encoded is up to the weight format's `load_pair` and `store_pair`.
#pragma once

#include "formats.h"

namespace omnizoo {

constexpr Index kPanelWidth = 32;
constexpr Index kPairWidth = 2 * kLanes;

// Numbered as in native.py. kGrouped is described in grouped.h, and all between in encodings.h.
enum class Encoding : Index { kWidened, kBFloat16Pairs, kInt8, kInt4, kGrouped };

struct Groups;

struct Matrix {
  void* data;
  Format format;  // of the weights that were packed
  Index num_outputs;
  Index num_inputs;
  Encoding encoding;
  Index panel_bytes;
  const Groups* groups = nullptr;  // for kGrouped
  // A stack of matrices in different encodings has only its shape and these.
  const Matrix* parts = nullptr;
  Index num_parts = 1;
  Index first_output = 0;  // of a part, within its stack
  const float* input_scales = nullptr;  // for kInt8 and kInt4: see refined.py

  const Matrix& part(Index index) const { return parts ? parts[index] : *this; }
  bool is_quantized() const { return encoding == Encoding::kInt8 || encoding == Encoding::kInt4; }
  Index num_panels() const { return ceil_div(num_outputs, kPanelWidth); }

  template <class Weight>
  Weight* panel(Index index) const {
    return reinterpret_cast<Weight*>(static_cast<char*>(data) + index * panel_bytes);
  }
};

template <class Weight>
ALWAYS_INLINE void load_pair(const Weight* from, Floats& first, Floats& second) {
  first = load(from);
  second = load(from + kLanes);
}

template <class Weight>
ALWAYS_INLINE void store_pair(Weight* to, Floats first, Floats second) {
  store(to, first);
  store(to + kLanes, second);
}

// Two bfloat16 vectors share 32-bit words, so that one shift or one mask widens each.
ALWAYS_INLINE void load_pair(const BFloat16* from, Floats& first, Floats& second) {
  Words words;
  std::memcpy(&words, from, sizeof(words));
  first = Floats(words << 16);
  second = Floats(words & 0xffff0000);
}

// Only for values that came from bfloat16.
ALWAYS_INLINE void store_pair(BFloat16* to, Floats first, Floats second) {
  const Words words = Words(first) >> 16 | Words(second);
  std::memcpy(to, &words, sizeof(words));
}

// Turns up to kPanelWidth rows of `depth` values into a panel.
template <class Weight>
void pack_panel(const Weight* rows, Index row_stride, Index num_rows, Index depth, Weight* panel) {
  for_vectors(depth, [&](Index start, Index count) {
    for (Index column = 0; column < kPanelWidth; column += kPairWidth) {
      Floats squares[2][kLanes];
      for (Index half = 0; half < 2; ++half) {
        UNROLLED for (Index lane = 0; lane < kLanes; ++lane) {
          const Index row = column + half * kLanes + lane;
          squares[half][lane] = row < num_rows ? load(rows + row * row_stride + start, count) : Floats{};
        }
        transpose(squares[half]);
      }
      for (Index i = 0; i < count; ++i) {
        store_pair(panel + (start + i) * kPanelWidth + column, squares[0][i], squares[1][i]);
      }
    }
  });
}

// Recovers one row of the matrix that was packed.
template <class Weight>
void unpack_row(const Matrix& matrix, Index row, float* to) {
  const Weight* pairs = matrix.panel<Weight>(row / kPanelWidth) + row % kPanelWidth / kPairWidth * kPairWidth;
  for (Index input = 0; input < matrix.num_inputs; ++input) {
    Floats pair[2];
    load_pair(pairs + input * kPanelWidth, pair[0], pair[1]);
    to[input] = pair[row % kPairWidth / kLanes][row % kLanes];
  }
}

}  // namespace omnizoo
