// The encodings of a matrix. Each says how its panels are laid out, packed and read, and how its inputs are staged.
//
// Staged rows are made of 32-bit words, which hold one float, two bfloat16 values, or two or four integers.
#pragma once

#include "quantize.h"
#include "tile.h"

#if defined(OMNIZOO_I8MM)
#include "row_pairs.h"
#endif

namespace omnizoo {

constexpr Index kWordBytes = 4;
// A word for each output of a panel.
constexpr Index kWordRowBytes = kPanelWidth * kWordBytes;

// What turns a staged row's integer sums back into floats.
struct RowScale {
  float scale;
  uint32_t excess;  // what kWeightOffset adds to each sum
};

// Up to kPanelWidth rows of a matrix, on their way into a panel.
template <class Weight>
struct PanelRows {
  const Weight* data;
  Index stride, num_rows, num_inputs;
};

// Floats that one row takes while it is rotated. The extra line keeps rows from colliding in the cache.
constexpr Index rotated_stride(Index num_inputs) { return round_up(num_inputs, kRotationBlock) + 16; }

// Weights that are widened to float, and multiplied exactly.
template <class Weight>
struct Widened {
  static constexpr bool kIsQuantized = false;
  static constexpr Index kBytesPerWord = kPanelWidth * sizeof(Weight);

  static Index num_words(Index num_inputs) { return num_inputs; }

  static void multiply(const TileProduct<char>& p, Index num_rows) {
    const auto* panel = reinterpret_cast<const Weight*>(p.panel);
    multiply_tile<Weight>({p.rows, panel, p.depth, p.sums, p.adds_to_sums, p.lookahead}, num_rows);
  }
};

// Like `multiply_rows`, for encodings whose words hold several inputs. A step is as many words as are decoded together.
template <class Codec, Index NumRows>
void multiply_words(const TileProduct<char>& product) {
  constexpr Index kVectors = tile_vectors(NumRows), kStepWords = Codec::kStepWords;
  const Index num_steps = product.depth / kStepWords, stride = product.lookahead.step * kStepWords;
  for (Index column = 0; column < kPanelWidth; column += kVectors * kLanes) {
    const Rows to = product.sums.from_column(column);
    const char* panel = product.panel + column * kWordBytes;
    const char* upcoming = static_cast<const char*>(product.lookahead.start);
    const float* inputs = product.rows;
    Words sums[NumRows][kVectors];
    UNROLLED for (Index row = 0; row < NumRows; ++row) {
      UNROLLED for (Index v = 0; v < kVectors; ++v) {
        sums[row][v] = product.adds_to_sums ? load_words(to[row] + v * kLanes) : Words{};
      }
    }
    for (Index step = 0; step < num_steps; ++step, inputs += kStepWords, upcoming += stride) {
      UNROLLED for (Index at = 0; at < kStepWords * Codec::kBytesPerWord; at += kCacheLine) prefetch(upcoming + at);
      UNROLLED for (Index word = 0; word < kStepWords; ++word) {
        Words weights[kVectors];
        UNROLLED for (Index v = 0; v < kVectors; ++v) weights[v] = Codec::read(panel + v * sizeof(Words), step, word);
        UNROLLED for (Index row = 0; row < NumRows; ++row) {
          const Words input = splat_word(inputs + row * kStagedStride + word);
          UNROLLED for (Index v = 0; v < kVectors; ++v) sums[row][v] = Codec::add(sums[row][v], weights[v], input);
        }
      }
    }
    UNROLLED for (Index row = 0; row < NumRows; ++row) {
      UNROLLED for (Index v = 0; v < kVectors; ++v) store_words(to[row] + v * kLanes, sums[row][v]);
    }
  }
}

template <class Codec, size_t... Row>
void multiply_word_tile(const TileProduct<char>& product, Index num_rows, std::index_sequence<Row...>) {
  static constexpr std::array kByRows{&multiply_words<Codec, Row + 1>...};
  kByRows[num_rows - 1](product);
}

#if defined(OMNIZOO_BF16)
// Panels of [pair of inputs][output][2], multiplied with inputs that are rounded to bfloat16.
struct BFloat16Pairs {
  static constexpr bool kIsQuantized = false;
  static constexpr Index kBytesPerWord = kWordRowBytes, kStepWords = 1;

  static Index num_words(Index num_inputs) { return ceil_div(num_inputs, 2); }
  ALWAYS_INLINE static Words read(const char* from, Index step, Index) {
    return load_words(from + step * kWordRowBytes);
  }
  ALWAYS_INLINE static Words add(Words sums, Words a, Words b) { return add_bfloat16_products(sums, a, b); }

  static void multiply(const TileProduct<char>& product, Index num_rows) {
    multiply_word_tile<BFloat16Pairs>(product, num_rows, std::make_index_sequence<kTileRows>{});
  }

  template <class LazyRow>
  static void stage(const StagedRows& staged, Index row, Index num_inputs, LazyRow values) {
    for (Index input = 0; input < num_inputs; input += 2 * kBlockDepth) {
      auto* to = reinterpret_cast<BFloat16*>(staged.at(row, input / 2));
      for_vectors(std::min(2 * kBlockDepth, num_inputs - input), [&](Index start, Index count) {
        store_shorts(to + start, Shorts(_mm512_maskz_cvtneps_pbh((1u << count) - 1, values(input + start, count))));
      });
    }
  }

  static void pack(const PanelRows<BFloat16>& rows, char* panel) {
    for (Index input = 0; input < rows.num_inputs; input += 2 * kLanes) {
      const Index count = std::min(2 * kLanes, rows.num_inputs - input);
      for (Index column = 0; column < kPanelWidth; column += kLanes) {
        Floats square[kLanes] = {};
        for (Index lane = 0; lane < std::min(kLanes, rows.num_rows - column); ++lane) {
          const BFloat16* from = rows.data + (column + lane) * rows.stride + input;
          square[lane] = Floats(_mm512_maskz_loadu_epi16((uint64_t{1} << count) - 1, from));
        }
        transpose(square);
        char* to = panel + input / 2 * kWordRowBytes + column * kWordBytes;
        for (Index i = 0; i < num_words(count); ++i) store_words(to + i * kWordRowBytes, Words(square[i]));
      }
    }
  }

  static void unpack(const char* panel, Index column, Index num_inputs, float* to) {
    for (Index input = 0; input < num_inputs; ++input) {
      const char* from = panel + input / 2 * kWordRowBytes + column * kWordBytes + input % 2 * sizeof(BFloat16);
      to[input] = load(reinterpret_cast<const BFloat16*>(from), 1)[0];
    }
  }
};
#endif

// A block of rotated inputs is [quad][output].
struct Int8Blocks {
  static constexpr Index kBytes = kRotationBlock / 4 * kWordRowBytes, kStepQuads = 1;
  // Weights are first rounded to whole numbers within kLimit, of which kUnit make one of int8's.
  static constexpr float kLimit = kMaxInt8, kUnit = 1;

  ALWAYS_INLINE static Words quads(const char* from, Index step, Index) {
    return load_words(from + step * kWordRowBytes);
  }

  // Each lane of `weights[input]` belongs to one output.
  static void write(const Floats* weights, char* to) {
    for (Index input = 0; input < kRotationBlock; input += 4, to += kWordRowBytes) {
      Words quads{};
      UNROLLED for (Index i = 0; i < 4; ++i) quads |= (nearest_integer(weights[input + i]) & 0xff) << quad_shift(i);
      store_words(to, quads ^ kQuadOffsets);
    }
  }
};

// A block is [output] words of four signed steps, one for each group; then [pair of quads][output] words of levels
// plus 8, with the first quad in the low nibbles.
struct Int4Blocks {
  static constexpr Index kGroups = kRotationBlock / kInt4Group, kStepQuads = kInt4Group / 4;
  static constexpr Index kBytes = (1 + kRotationBlock / 8) * kWordRowBytes;
  static constexpr float kUnit = 4, kLimit = kUnit * 8 * kMaxInt4Step;

  ALWAYS_INLINE static Words quads(const char* from, size_t group, Index quad) {
    const char* block = from + group / kGroups * kBytes;
    const Words step = Words(Ints(load_words(block) << uint32_t(24 - group % kGroups * 8)) >> 24);
    const Halves steps = Halves(step << 16 | (step & 0xffff));
    const Words nibbles = load_words(block + (1 + group % kGroups * 2 + quad / 2) * kWordRowBytes);
    const Halves levels = Halves((quad % 2 ? nibbles >> 4 : nibbles) & 0x0f0f0f0f);
    // Each byte ends between 8 and 248, so whatever it carries into its neighbour on the way is taken back.
    return Words(levels * steps + (uint16_t(kQuadOffsets) - 0x0808 * steps));
  }

  static void write(const Floats* weights, char* to) {
    Words all_steps{};
    for (Index group = 0; group < kGroups; ++group) {
      Floats values[kInt4Group];
      for (Index i = 0; i < kInt4Group; ++i) values[i] = nearest_whole(weights[group * kInt4Group + i]) / kUnit;
      const Floats steps = best_int4_steps(values);
      all_steps |= (nearest_integer(steps) & 0xff) << uint32_t(8 * group);
      for (Index pair = 0; pair < 2; ++pair) {
        Words nibbles{};
        UNROLLED for (Index i = 0; i < 8; ++i) {
          nibbles |= nearest_integer(int4_levels(values[8 * pair + i], steps) + 8) << (quad_shift(i % 4) + i / 4 * 4);
        }
        store_words(to + (1 + 2 * group + pair) * kWordRowBytes, nibbles);
      }
    }
    store_words(to, all_steps);
  }
};

// Rounds a rotated row to int8, into its place among the staged rows.
inline RowScale stage_integers(const StagedRows& staged, Index row, const float* rotated, Index num_inputs,
                               float largest) {
  constexpr Index kPerWord = kWordBytes / sizeof(StagedInteger), kPerBlock = kBlockDepth * kPerWord;
  const Index width = round_up(num_inputs, kRotationBlock);
  const float factor = kMaxInt8 / largest;
  Words sums{};
  for (Index input = 0; input < width; input += kPerBlock) {
    auto* to = reinterpret_cast<StagedInteger*>(staged.at(row, input / kPerWord));
    for (Index i = 0, count = std::min(kPerBlock, width - input); i < count; i += kLanes) {
      const Words integers = nearest_integer(load(rotated + input + i) * factor);
      store_integers(to + i, integers);
      sums += integers;
    }
  }
  uint32_t sum = 0;
  for (Index lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return {largest / kMaxInt8, sum * kWeightOffset};
}

// A panel is its blocks, and then the scale of each output.
template <class Blocks>
struct Quantized {
  static constexpr bool kIsQuantized = true;
  static constexpr Index kBlockWords = kRotationBlock / 4 * kQuadParts;
  static constexpr Index kBytesPerWord = Blocks::kBytes / kBlockWords, kStepWords = Blocks::kStepQuads * kQuadParts;

  static Index num_words(Index num_inputs) { return ceil_div(num_inputs, kRotationBlock) * kBlockWords; }
  static Index scales_offset(Index num_inputs) { return num_words(num_inputs) * kBytesPerWord; }

  ALWAYS_INLINE static Words read(const char* from, Index step, Index word) {
    return part_of_quads(Blocks::quads(from, step, word / kQuadParts), word % kQuadParts);
  }
  ALWAYS_INLINE static Words add(Words sums, Words a, Words b) { return add_integer_products(sums, a, b); }

  static void multiply(const TileProduct<char>& product, Index num_rows) {
#if defined(OMNIZOO_I8MM)
    if (num_rows == 1) return multiply_words<Quantized, 1>(product);
    multiply_paired_tile<Quantized>(product, num_rows, std::make_index_sequence<kTileRows - 1>{});
#else
    multiply_word_tile<Quantized>(product, num_rows, std::make_index_sequence<kTileRows>{});
#endif
  }

  // `rotated` has room for kLanes rows.
  template <class Weight>
  static void pack(const PanelRows<Weight>& rows, char* panel, Rows rotated) {
    float* scales = reinterpret_cast<float*>(panel + scales_offset(rows.num_inputs));
    for (Index column = 0; column < kPanelWidth; column += kLanes) {
      Floats largest{};
      for (Index lane = 0; lane < kLanes; ++lane) {
        const Index row = std::min(column + lane, rows.num_rows - 1);  // the last row pads the panel
        largest[lane] = write_rotated(rotated[lane], rows.num_inputs, values_of(rows.data + row * rows.stride));
      }
      store(scales + column, largest / Blocks::kLimit * Blocks::kUnit);
      write_blocks(rotated, rows.num_inputs, Blocks::kLimit / largest, panel + column * kWordBytes);
    }
  }

  static void unpack(const char* panel, Index column, Index num_inputs, float* to) {
    const float scale = reinterpret_cast<const float*>(panel + scales_offset(num_inputs))[column];
    const char* from = panel + column / kLanes * sizeof(Words);
    for (Index input = 0; input < num_inputs; input += kRotationBlock) {
      float block[kRotationBlock];
      for (Index start = 0; start < kRotationBlock; start += 4) {
        const Index index = (input + start) / 4;
        const Words quads = Blocks::quads(from, index / Blocks::kStepQuads, index % Blocks::kStepQuads);
        const uint32_t quad = quads[column % kLanes];
        for (Index i = 0; i < 4; ++i) block[start + i] = float(quad >> quad_shift(i) & 0xff) - 128;
      }
      rotate_blocks(block, kRotationBlock);
      write_row(to + input, std::min(kRotationBlock, num_inputs - input), scaled(block, scale));
    }
  }

 private:
  static void write_blocks(Rows rotated, Index num_inputs, Floats factors, char* to) {
    for (Index input = 0; input < num_inputs; input += kRotationBlock, to += Blocks::kBytes) {
      Floats weights[kRotationBlock];
      for (Index start = 0; start < kRotationBlock; start += kLanes) {
        Floats square[kLanes];
        UNROLLED for (Index lane = 0; lane < kLanes; ++lane) square[lane] = load(rotated[lane] + input + start);
        transpose(square);
        UNROLLED for (Index i = 0; i < kLanes; ++i) weights[start + i] = square[i] * factors;
      }
      Blocks::write(weights, to);
    }
  }
};

// Calls `visit` with a value of the type of the matrix's encoding.
template <class Visit>
void with_encoding(const Matrix& matrix, Visit visit) {
  if (matrix.encoding == Encoding::kInt8) return visit(Quantized<Int8Blocks>{});
  if (matrix.encoding == Encoding::kInt4) return visit(Quantized<Int4Blocks>{});
#if defined(OMNIZOO_BF16)
  if (matrix.encoding == Encoding::kBFloat16Pairs) return visit(BFloat16Pairs{});
#endif
  with_format(matrix.format, [&](auto weight) { visit(Widened<decltype(weight)>{}); });
}

}  // namespace omnizoo
