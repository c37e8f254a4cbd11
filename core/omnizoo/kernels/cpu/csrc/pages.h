// A block of keys that is read where it lies in the KV cache. For the few rows of a decoding sequence, copying it into
// panels would cost more than the products do.
//
// Each sum takes its terms in the order that `multiply_tile` does, so the results are those of a KeyBlock, bit for bit.
#pragma once

#include "softmax.h"

namespace omnizoo {

constexpr Index kBlockPages = kBlockKeys / kPageSize;
static_assert(kPanelWidth % kPageSize == 0 && kPageSize % kLanes == 0);

template <class Stored>
struct PagedBlock {
  struct Page {
    const Stored* keys;    // [channel][token]
    const Stored* values;  // [token][channel]
    const Stored* upcoming_keys;
  };

  Page pages[kBlockPages];
  Index head_size;

  // Pages are scattered, so the processor cannot guess what comes next. Reading keys prefetches their values, and
  // reading values prefetches the upcoming keys, which keeps memory evenly busy.
  void score(const StagedRows& queries, Index first_row, Index num_rows, Index num_keys, Rows scores) const {
    for_row_groups(num_rows, [&](Index row, auto group_size) {
      for_strips<kMaxVectors>(round_up(num_keys, kLanes), [&](Index key, auto num_vectors, Index) {
        constexpr Index kVectors = decltype(num_vectors)::value;
        for (Index channel = 0; channel < head_size; channel += kBlockDepth) {
          const Stored *keys[kVectors], *values[kVectors];
          UNROLLED for (Index v = 0; v < kVectors; ++v) {
            const Page& page = pages[(key + v * kLanes) / kPageSize];
            const Index start = channel * kPageSize + (key + v * kLanes) % kPageSize;
            keys[v] = page.keys + start;
            values[v] = page.values + start;
          }
          Sums<decltype(group_size)::value, kVectors> sums;
          sums.add(queries.at(first_row + row, channel), std::min(kBlockDepth, head_size - channel),
                   [&](Index i, Index v) {
                     prefetch(values[v] + i * kPageSize);
                     return load(keys[v] + i * kPageSize);
                   });
          sums.write(scores.from_row(row).from_column(key), channel > 0);
        }
      });
    });
  }

  void sum_values(Rows weights, Index num_rows, Index num_keys, Rows results) const {
    for_row_groups(num_rows, [&](Index row, auto group_size) {
      for_strips<kMaxVectors>(head_size, [&](Index channel, auto num_vectors, Index count) {
        constexpr Index kVectors = decltype(num_vectors)::value;
        Sums<decltype(group_size)::value, kVectors> sums;
        for (Index key = 0; key < num_keys; key += kPageSize) {
          const Page& page = pages[key / kPageSize];
          const Stored *values = page.values + channel, *upcoming = page.upcoming_keys + channel * kPageSize;
          sums.add(weights[row] + key, std::min(kPageSize, num_keys - key), [&](Index i, Index v) {
            if (v * kLanes * sizeof(Stored) % kCacheLine == 0) prefetch(upcoming + (i * kVectors + v) * kLanes);
            return load(values + i * head_size + v * kLanes, kVectors > 1 ? kLanes : count);
          });
        }
        sums.write(results.from_row(row).from_column(channel), false);
      });
    });
  }

  void copy_to(const KeyBlock& block, Index num_keys) const {
    for (Index key = 0; key < num_keys; key += kPageSize) {
      const Page& page = pages[key / kPageSize];
      float* panel = block.key(key);
      for (Index channel = 0; channel < head_size; ++channel) {
        write_row(panel + channel * kPanelWidth, kPageSize, values_of(page.keys + channel * kPageSize));
      }
      const Index num_tokens = std::min(kPageSize, num_keys - key);
      for (Index i = 0; i < num_tokens; ++i) block.write_value(key + i, page.values + i * head_size);
    }
  }

 private:
  static constexpr Index kMaxRows = 6, kMaxVectors = kRegisters / 8;

  template <Index NumRows, Index NumVectors>
  struct Sums {
    Floats vectors[NumRows][NumVectors] = {};

    // Adds staged rows times `depth` stored rows, whose vectors are `read(row, vector)`.
    template <class Read>
    ALWAYS_INLINE void add(const float* inputs, Index depth, Read read) {
      for (Index i = 0; i < depth; ++i) {
        Floats factors[NumVectors];
        UNROLLED for (Index v = 0; v < NumVectors; ++v) factors[v] = read(i, v);
        UNROLLED for (Index row = 0; row < NumRows; ++row) {
          const Floats input = splat(inputs[row * kStagedStride + i]);
          UNROLLED for (Index v = 0; v < NumVectors; ++v) vectors[row][v] = mul_add(input, factors[v], vectors[row][v]);
        }
      }
    }

    ALWAYS_INLINE void write(Rows to, bool adds) const {
      UNROLLED for (Index row = 0; row < NumRows; ++row) {
        UNROLLED for (Index v = 0; v < NumVectors; ++v) {
          float* place = to[row] + v * kLanes;
          store(place, adds ? vectors[row][v] + load(place) : vectors[row][v]);
        }
      }
    }
  };

  // Calls `visit(first_row, size)` with the size as a constant.
  template <class Visit>
  static void for_row_groups(Index num_rows, Visit visit) {
    for (Index row = 0; row < num_rows; row += kMaxRows) {
      switch (num_rows - row) {
        case 1: visit(row, std::integral_constant<Index, 1>{}); break;
        case 2: visit(row, std::integral_constant<Index, 2>{}); break;
        case 3: visit(row, std::integral_constant<Index, 3>{}); break;
        case 4: visit(row, std::integral_constant<Index, 4>{}); break;
        case 5: visit(row, std::integral_constant<Index, 5>{}); break;
        default: visit(row, std::integral_constant<Index, kMaxRows>{});
      }
    }
  }
};

}  // namespace omnizoo
