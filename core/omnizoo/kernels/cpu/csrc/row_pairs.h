// Arm's int8 matrix instruction, which multiplies two rows by two outputs over eight inputs.
//
// Panels keep the layout of dot products, which a single row still uses: two words of a vector of outputs are zipped
// into two operands. The sums are exact, and so the same either way.
#pragma once

#include "dots.h"
#include "tile.h"

namespace omnizoo {

// Like `multiply_words`. An odd last row is paired with itself.
template <class Codec, Index NumRows>
void multiply_row_pairs(const TileProduct<char>& product) {
  constexpr Index kPairs = ceil_div(NumRows, 2), kVectors = tile_vectors(2 * kPairs);
  constexpr Index kStepWords = std::max<Index>(Codec::kStepWords, 2);
  const auto second_of = [](Index pair) { return std::min(2 * pair + 1, NumRows - 1); };
  const auto lower = [](Words a, Words b) { return Words(vzip1q_u64(uint64x2_t(a), uint64x2_t(b))); };
  const auto upper = [](Words a, Words b) { return Words(vzip2q_u64(uint64x2_t(a), uint64x2_t(b))); };
  for (Index column = 0; column < kPanelWidth; column += kVectors * kLanes) {
    const Rows to = product.sums.from_column(column);
    const char* panel = product.panel + column * sizeof(uint32_t);
    const char* upcoming = static_cast<const char*>(product.lookahead.start);
    Words sums[kPairs][kVectors][2] = {};  // each is [row][output]
    for (Index first = 0; first < product.depth; first += kStepWords, upcoming += product.lookahead.step * kStepWords) {
      UNROLLED for (Index at = 0; at < kStepWords * Codec::kBytesPerWord; at += kCacheLine) prefetch(upcoming + at);
      UNROLLED for (Index word = 0; word < kStepWords; word += 2) {
        int8x16_t inputs[kPairs];
        UNROLLED for (Index pair = 0; pair < kPairs; ++pair) {
          const auto eight = [&](Index row) {
            return vld1_s8(reinterpret_cast<const int8_t*>(product.rows + row * kStagedStride + first + word));
          };
          inputs[pair] = vcombine_s8(eight(2 * pair), eight(second_of(pair)));
        }
        UNROLLED for (Index v = 0; v < kVectors; ++v) {
          const auto quads = [&](Index at) {
            const Index step = first / Codec::kStepWords + at / Codec::kStepWords;
            return uint32x4_t(Codec::read(panel + v * sizeof(Words), step, at % Codec::kStepWords));
          };
          const uint32x4x2_t weights = vzipq_u32(quads(word), quads(word + 1));
          UNROLLED for (Index pair = 0; pair < kPairs; ++pair) {
            UNROLLED for (Index half = 0; half < 2; ++half) {
              Words& sum = sums[pair][v][half];
              sum = Words(vmmlaq_s32(int32x4_t(sum), inputs[pair], int8x16_t(weights.val[half])));
            }
          }
        }
      }
    }
    UNROLLED for (Index row = 0; row < NumRows; ++row) {
      UNROLLED for (Index v = 0; v < kVectors; ++v) {
        const auto& [left, right] = sums[row / 2][v];
        const Words own = row % 2 ? upper(left, right) : lower(left, right);
        store_words(to[row] + v * kLanes, product.adds_to_sums ? own + load_words(to[row] + v * kLanes) : own);
      }
    }
  }
}

template <class Codec, size_t... Row>
void multiply_paired_tile(const TileProduct<char>& product, Index num_rows, std::index_sequence<Row...>) {
  static constexpr std::array kByRows{&multiply_row_pairs<Codec, Row + 2>...};
  kByRows[num_rows - 2](product);
}

}  // namespace omnizoo
