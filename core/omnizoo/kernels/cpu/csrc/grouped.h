// Products with a checkpoint's quantised weights, whose groups have scales and offsets: see prequantized.py.
//
// A span is 16 or 32 columns that lie in one group. Its levels are multiplied as they are, and its sum is then scaled
// and added in float. Only integers with exact inputs are widened first, a block at a time.
#pragma once

#include "levels.h"

namespace omnizoo {

constexpr Index kMinSpan = 16, kMaxSpans = kBlockDepth / kMinSpan;

// What a matrix has beside its levels. Each array is [panel][group or block][output], and all but `scales` may be null.
struct Groups {
  const void *scales, *minimums;  // in the matrix's format, for each block
  const int8_t *group_scales, *group_minimums, *zeros;
  const int32_t* order;
  Index bits, num_columns, group_size, num_groups, groups_per_block, num_blocks;
  Index zero;  // of all groups, without `zeros`
  bool is_float, rounds_inputs;

  Index span() const { return group_size % kStepColumns ? kMinSpan : kStepColumns; }

  // Calls `visit` with a value of the type of the levels.
  template <class Visit>
  void with_levels(Visit visit) const {
#if defined(OMNIZOO_BF16)
    if (is_float && rounds_inputs) return visit(FloatLevelPairs{});
#endif
    if (is_float) return visit(FloatLevels{});
    switch (bits) {
      case 4: return visit(IntegerLevels<4>{});
      case 5: return visit(IntegerLevels<5>{});
      case 6: return visit(IntegerLevels<6>{});
      default: return visit(IntegerLevels<8>{});
    }
  }
};

// The most that a row of any part has. Filled-up groups make them more than the inputs.
inline Index num_columns(const Matrix& stack) {
  Index most = stack.num_inputs;
  for (Index index = 0; index < stack.num_parts; ++index) {
    if (const Groups* groups = stack.part(index).groups) most = std::max(most, groups->num_columns);
  }
  return most;
}

// A staged block of a row for integer products. All but the integers are for each span.
struct RoundedInputs {
  int8_t integers[kBlockDepth];
  float scales[kMaxSpans];
  int32_t starts[kMaxSpans];  // of the integer sums, which take off the matrix's zero
  float sums[kMaxSpans];      // of the rounded inputs, for the groups' offsets

  void write(const float* x, Index depth, Index span, int32_t zero) {
    constexpr Index kVectors = kStepColumns / kLanes;
    for (Index column = 0; column < depth; column += kStepColumns) {
      Floats largest = splat(1e-30f), halves[2] = {};
      UNROLLED for (Index v = 0; v < kVectors; ++v) largest = larger(largest, abs(load(x + column + v * kLanes)));
      const float peak = reduce(largest, larger, Lanes{}), factor = kMaxInt8 / peak, scale = peak / kMaxInt8;
      UNROLLED for (Index v = 0; v < kVectors; ++v) {
        const Floats scaled = load(x + column + v * kLanes) * factor;
        store_bytes(integers + column + v * kLanes, nearest_integer(scaled));
        halves[2 * v / kVectors] += nearest_whole(scaled);
      }
      const auto note = [&](Index index, Floats wholes) {
        const float sum = sum_of_lanes(wholes);
        scales[index] = scale;
        starts[index] = nearest_integer(splat(sum))[0] * -zero;
        sums[index] = sum * scale;
      };
      if (span == kStepColumns) {
        note(column / kStepColumns, halves[0] + halves[1]);
      } else {
        for (Index half = 0; half < 2; ++half) note(column / kMinSpan + half, halves[half]);
      }
    }
  }
};
static_assert(sizeof(RoundedInputs) <= kStagedStride * sizeof(float));

// Stages the inputs `x` in the order of the columns, padded with zeros to whole steps.
inline void stage_grouped(const StagedRows& staged, Index row, const float* x, const Groups& groups) {
  for (Index first = 0; first < groups.num_columns; first += kBlockDepth) {
    const Index count = std::min(kBlockDepth, groups.num_columns - first), depth = round_up(count, kStepColumns);
    float block[kBlockDepth], *to = staged.at(row, first);
    const float* from = x + first;
    if (groups.order || count < depth) {
      for (Index i = 0; i < depth; ++i) {
        const Index input = i >= count ? -1 : groups.order ? groups.order[first + i] : first + i;
        block[i] = input < 0 ? 0 : x[input];
      }
      from = block;
    }
    groups.with_levels([&](auto levels) {
      using Levels = decltype(levels);
      if constexpr (Levels::kIsInteger) {
        auto* rounded = reinterpret_cast<RoundedInputs*>(to);
        if (groups.rounds_inputs) return rounded->write(from, depth, groups.span(), groups.zero - Levels::kShift);
      }
      if constexpr (Levels::kPerWord == 2) return write_row(reinterpret_cast<BFloat16*>(to), depth, values_of(from));
      write_row(to, depth, values_of(from));
    });
  }
}

// Up to kBlockDepth columns of one panel, with the float scale, zero and minimum of each span.
class GroupedBlock {
 public:
  // Rows that are multiplied at once.
  static constexpr Index kMaxRows = kLanes == 16 ? 8 : 4;

  // `upcoming` is as many bytes to prefetch as the levels take. Memory is kept busy only if that is spread over all
  // the work, so kEarlyLines of each step are asked for while the scales are read.
  GroupedBlock(const Matrix& matrix, Index panel, Index first_column, const char* upcoming)
      : groups_(*matrix.groups),
        levels_(levels_at(matrix, panel, first_column)),
        depth_(round_up(std::min(kBlockDepth, groups_.num_columns - first_column), kStepColumns)),
        is_first_(first_column == 0),
        upcoming_(upcoming) {
    with_format(matrix.format, [&](auto scale) { read_scales<decltype(scale)>(panel, first_column); });
  }

  static const char* levels_at(const Matrix& matrix, Index panel, Index column) {
    return matrix.panel<char>(panel) + column * matrix.groups->bits * kPanelWidth / 8;
  }

  // Writes the exact weights of kLanes outputs, [column][kPanelWidth].
  void widen(Index output, float* to) const {
    groups_.with_levels([&](auto levels) { widen_levels<decltype(levels)>(output, to + output); });
  }

  // Adds to the sums, [row][kPanelWidth], of the blocks before.
  void multiply(const float* rows, Index num_rows, Rows sums) {
    if (!groups_.is_float && !groups_.rounds_inputs) return multiply_widened(rows, num_rows, sums);
    if (groups_.zeros) add_zeros_to_minimums();
    groups_.with_levels([&](auto levels) {
      using Levels = decltype(levels);
      const Index num_tiles = num_rows / kMaxRows + __builtin_popcount(num_rows % kMaxRows);
      constexpr Index kLateBytes = Levels::kStepBytes - kEarlyLines * kCacheLine;
      const Lookahead lookahead{upcoming_, num_tiles == 1 ? kLateBytes : kLateBytes / num_tiles};
      if (groups_.span() == kMinSpan) return multiply_tiles<Levels, kMinSpan>(rows, num_rows, sums, lookahead);
      multiply_tiles<Levels, kStepColumns>(rows, num_rows, sums, lookahead);
    });
  }

 private:
  static constexpr Index kEarlyLines = 2;

  template <class Scale>
  void read_scales(Index panel, Index first_column) {
    const Groups groups = groups_;
    const Index span = groups.span();
    const char* upcoming = upcoming_;
    upcoming_ += depth_ / kStepColumns * kEarlyLines * kCacheLine;
    Index group = first_column / groups.group_size, in_group = first_column % groups.group_size;
    Index block = group / groups.groups_per_block, in_block = group % groups.groups_per_block;
    for (Index index = 0, column = 0; column < depth_; ++index, column += span) {
      const Index group_at = (panel * groups.num_groups + group) * kPanelWidth;
      const Index block_at = (panel * groups.num_blocks + block) * kPanelWidth;
      const auto read = [&](const void* of_blocks, const int8_t* factors, float* to) {
        const Scale* from = static_cast<const Scale*>(of_blocks) + block_at;
        UNROLLED for (Index at = 0; at < kPanelWidth; at += kLanes) {
          store(to + at, factors ? load(from + at) * to_floats(load_bytes(factors + group_at + at)) : load(from + at));
        }
      };
      prefetch(upcoming);
      read(groups.scales, groups.group_scales, scales_[index]);
      if (span == kStepColumns) prefetch(upcoming + kCacheLine);
      upcoming += span * kEarlyLines * kCacheLine / kStepColumns;
      if (groups.minimums) read(groups.minimums, groups.group_minimums, minimums_[index]);
      if (groups.zeros) {
        UNROLLED for (Index at = 0; at < kPanelWidth; at += kLanes) {
          store(zeros_[index] + at, to_floats(load_bytes(groups.zeros + group_at + at) & 0xff));
        }
      }
      // The last group also serves the padding.
      if ((in_group += span) < groups.group_size || group + 1 == groups.num_groups) continue;
      in_group = 0, ++group;
      if (++in_block == groups.groups_per_block) in_block = 0, ++block;
    }
  }

  void add_zeros_to_minimums() {
    for (Index index = 0, column = 0; column < depth_; ++index, column += groups_.span()) {
      UNROLLED for (Index at = 0; at < kPanelWidth; at += kLanes) {
        const Floats minimum = groups_.minimums ? load(minimums_[index] + at) : Floats{};
        store(minimums_[index] + at, mul_add(load(scales_[index] + at), load(zeros_[index] + at), minimum));
      }
    }
  }

  template <class Levels>
  void widen_levels(Index output, float* to) const {
    const char* step = levels_ + output * Levels::kOutputBytes;
    for (Index first = 0; first < depth_; first += kStepColumns, step += Levels::kStepBytes) {
      UNROLLED for (Index half = 0; half < kStepColumns; half += kMinSpan) {
        const Index index = groups_.span() == kMinSpan ? (first + half) / kMinSpan : first / kStepColumns;
        const Floats scale = load(scales_[index] + output);
        const Floats zero = groups_.zeros ? load(zeros_[index] + output) : splat(groups_.zero);
        const Floats minimum = groups_.minimums ? load(minimums_[index] + output) : Floats{};
        UNROLLED for (Index i = 0; i < kMinSpan; ++i) {
          store(to + (first + half + i) * kPanelWidth, (Levels::level(step, half + i) - zero) * scale - minimum);
        }
      }
    }
  }

  void multiply_widened(const float* rows, Index num_rows, Rows sums) const {
    alignas(kCacheLine) float weights[kBlockDepth * kPanelWidth];
    for (Index output = 0; output < kPanelWidth; output += kLanes) widen(output, weights);
    const Partition tiles(num_rows, kTileRows);
    const Lookahead lookahead{upcoming_, (groups_.bits * kWordRowBytes - kEarlyLines * kCacheLine) / kStepColumns};
    for (Index tile = 0; tile < tiles.num_parts; ++tile) {
      const Index row = tiles.start(tile);
      multiply_tile<float>({rows + row * kStagedStride, weights, depth_, sums.from_row(row), !is_first_, lookahead},
                           tiles.size(tile));
    }
  }

  // Only powers of two are compiled. The tiles share the prefetching.
  template <class Levels, Index Span, Index NumRows = kMaxRows>
  void multiply_tiles(const float* rows, Index num_rows, Rows sums, Lookahead lookahead) const {
    for (; num_rows >= NumRows; num_rows -= NumRows, rows += NumRows * kStagedStride, sums = sums.from_row(NumRows)) {
      for (Index output = 0; output < kPanelWidth; output += tile_vectors(NumRows) * kLanes) {
        start_sums<NumRows>(rows, sums.from_column(output), output);
        add_spans<Levels, Span, NumRows>(rows, sums.data + output, output, lookahead);
      }
      lookahead.start = static_cast<const char*>(lookahead.start) + depth_ / kStepColumns * lookahead.step;
    }
    if constexpr (NumRows > 1) multiply_tiles<Levels, Span, NumRows / 2>(rows, num_rows, sums, lookahead);
  }

  static const RoundedInputs& rounded(const float* rows, Index row) {
    return *reinterpret_cast<const RoundedInputs*>(rows + row * kStagedStride);
  }

  // Clears the sums for the first block, and takes off what this one's offsets amount to.
  template <Index NumRows>
  void start_sums(const float* rows, Rows sums, Index output) const {
    constexpr Index kVectors = tile_vectors(NumRows);
    const bool has_offsets = groups_.minimums || groups_.zeros;
    if (!has_offsets && !is_first_) return;
    Floats taken[NumRows][kVectors] = {};
    for (Index index = 0, column = 0; has_offsets && column < depth_; ++index, column += groups_.span()) {
      UNROLLED for (Index row = 0; row < NumRows; ++row) {
        const Floats sum = splat(rounded(rows, row).sums[index]);
        UNROLLED for (Index v = 0; v < kVectors; ++v) {
          taken[row][v] = mul_add(sum, load(minimums_[index] + output + v * kLanes), taken[row][v]);
        }
      }
    }
    UNROLLED for (Index row = 0; row < NumRows; ++row) {
      UNROLLED for (Index v = 0; v < kVectors; ++v) {
        store(sums[row] + v * kLanes, (is_first_ ? Floats{} : load(sums[row] + v * kLanes)) - taken[row][v]);
      }
    }
  }

  // The float sums stay in memory, which leaves the registers to those of a span.
  template <class Levels, Index Span, Index NumRows>
  __attribute__((noinline)) void add_spans(const float* rows, float* totals, Index output, Lookahead lookahead) const {
    constexpr Index kVectors = tile_vectors(NumRows), kSpanWords = Span / Levels::kPerWord;
    constexpr Index kLines = Levels::kStepBytes / kCacheLine - kEarlyLines, kWords = kStepColumns / Levels::kPerWord;
    const char *step = levels_ + output * Levels::kOutputBytes, *upcoming = static_cast<const char*>(lookahead.start);
    for (Index first = 0, end = depth_ / Span; first < end; first += kStepColumns / Span) {
      UNROLLED for (Index part = 0; part < kStepColumns / Span; ++part) {
        const Index index = first + part;
        Words sums[NumRows][kVectors];
        UNROLLED for (Index row = 0; row < NumRows; ++row) {
          const Words start = Levels::kIsInteger ? splat_word(rounded(rows, row).starts + index) : Words{};
          UNROLLED for (Index v = 0; v < kVectors; ++v) sums[row][v] = start;
        }
#pragma GCC unroll 32
        for (Index word = 0; word < kSpanWords; ++word) {
          const Index done = part * kSpanWords + word;
          UNROLLED for (Index line = done * kLines / kWords; line < (done + 1) * kLines / kWords; ++line) {
            prefetch(upcoming + line * kCacheLine);
          }
          Words levels[kVectors];
          UNROLLED for (Index v = 0; v < kVectors; ++v) {
            levels[v] = Levels::read(step + v * kLanes * Levels::kOutputBytes, part * kSpanWords + word);
          }
          UNROLLED for (Index row = 0; row < NumRows; ++row) {
            const Words input = splat_word(rows + row * kStagedStride + index * kSpanWords + word);
            UNROLLED for (Index v = 0; v < kVectors; ++v) sums[row][v] = Levels::add(sums[row][v], levels[v], input);
          }
        }
        Floats scales[kVectors];
        UNROLLED for (Index v = 0; v < kVectors; ++v) scales[v] = load(scales_[index] + output + v * kLanes);
        UNROLLED for (Index row = 0; row < NumRows; ++row) {
          Floats unit;
          if constexpr (Levels::kIsInteger) {
            unit = splat(rounded(rows, row).scales[index]);
          } else {
            unit = splat(Levels::kUnit);
          }
          UNROLLED for (Index v = 0; v < kVectors; ++v) {
            const Floats sum = Levels::kIsInteger ? to_floats(Ints(sums[row][v])) : Floats(sums[row][v]);
            float* total = totals + row * kPanelWidth + v * kLanes;
            store(total, mul_add(sum * unit, scales[v], load(total)));
          }
        }
      }
      step += Levels::kStepBytes, upcoming += lookahead.step;
    }
  }

  const Groups& groups_;
  const char* const levels_;
  const Index depth_;
  const bool is_first_;
  const char* upcoming_;
  alignas(kCacheLine) float scales_[kMaxSpans][kPanelWidth], zeros_[kMaxSpans][kPanelWidth],
      minimums_[kMaxSpans][kPanelWidth];
};

inline void gather_grouped(const Matrix& matrix, Index row, float* to) {
  const Groups& groups = *matrix.groups;
  const Index output = row % kPanelWidth;
  for (Index first = 0; first < groups.num_columns; first += kBlockDepth) {
    alignas(kCacheLine) float weights[kBlockDepth * kPanelWidth];
    const char* next = GroupedBlock::levels_at(matrix, row / kPanelWidth, first + kBlockDepth);
    GroupedBlock(matrix, row / kPanelWidth, first, next).widen(output / kLanes * kLanes, weights);
    for (Index i = 0; i < std::min(kBlockDepth, groups.num_columns - first); ++i) {
      const Index input = groups.order ? groups.order[first + i] : first + i;
      if (input >= 0) to[input] = weights[i * kPanelWidth + output];
    }
  }
}

}  // namespace omnizoo
