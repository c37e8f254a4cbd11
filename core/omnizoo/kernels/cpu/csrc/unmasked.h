// Attention in which every query sees every key, as in an encoder.
//
// Each query has a vector lane to itself, from its scores to its result. So the softmax never combines lanes, no head
// size needs padding, and a query's result does not depend on the others.
#pragma once

#include <cmath>

#include "operands.h"
#include "softmax.h"

namespace omnizoo {

// The keys and values of one head.
struct HeadKeys {
  Rows keys, values;
  Index num_keys;
};

template <class Operands>
class UnmaskedAttention {
 public:
  static constexpr Index kBandVectors = kRegisters / 8, kBandQueries = kBandVectors * kLanes;

  static Index memory_size(Index num_queries, Index head_size) {
    const Index width = round_up(head_size, kLanes);
    return kKeys * (2 * width + kBandQueries) + round_up(num_queries, kBandQueries) * (2 * width + 2);
  }

  UnmaskedAttention(float* memory, Index head_size)
      : head_size_(head_size),
        depth_(ceil_div(head_size, kTerms)),
        width_(round_up(head_size, kLanes)),
        keys_{memory, round_up(depth_, kLanes)},
        values_{memory + kKeys * width_, width_},
        scores_(memory + 2 * kKeys * width_) {}

  // `query(i)` and `output(i)` give the place of a query and of its result.
  template <class Query, class Output>
  void run(Index num_queries, Query query, const HeadKeys& head, Output output) const {
    for (Index first = 0; first < num_queries; first += kLanes) {
      read_queries(first, std::min(kLanes, num_queries - first), query);
    }
    for (Index key = 0; key < head.num_keys; key += kKeys) {
      const Index num_keys = std::min(kKeys, head.num_keys - key);
      read_block(head, key, num_keys);
      for (Index first = 0; first < num_queries;) {
        const Index num_vectors = ceil_div(num_queries - first, kLanes);
        if (num_vectors >= kBandVectors) {
          first += absorb<kBandVectors>(band_of(first), num_keys, key == 0);
        } else if (num_vectors >= 2) {
          first += absorb<2>(band_of(first), num_keys, key == 0);
        } else {
          first += absorb<1>(band_of(first), num_keys, key == 0);
        }
      }
    }
    for (Index first = 0; first < num_queries; first += kLanes) {
      write_results(first, std::min(kLanes, num_queries - first), head.num_keys > 0, output);
    }
  }

 private:
  static constexpr Index kTerms = Operands::kTerms;
  // Keys in a block: whole tiles, and few enough that a band's scores stay in the first-level cache.
  static constexpr Index kKeys = 72;

  // The state of kBandQueries queries, in rows of that width.
  struct Band {
    float* peaks;     // the highest score so far
    float* totals;    // of the weights, which are 2^(score - peak)
    float* queries;   // a row for each operand
    float* weighted;  // a row for each channel
  };

  Band band_of(Index query) const {
    float* rows = scores_ + (kKeys + query / kBandQueries * (2 * width_ + 2)) * kBandQueries + query % kBandQueries;
    return {rows, rows + kBandQueries, rows + 2 * kBandQueries, rows + (2 + width_) * kBandQueries};
  }

  // A vector of a head's operands. Reading it prefetches the next head's, which a worker usually goes on to.
  ALWAYS_INLINE Floats read_operands(const float* head, Index first_operand, float scale) const {
    Floats terms[kTerms];
    UNROLLED for (Index term = 0; term < kTerms; ++term) {
      const Index channel = first_operand * kTerms + term * kLanes;
      prefetch(head + head_size_ + channel);
      const Index count = std::min(kLanes, head_size_ - channel);
      terms[term] = count > 0 ? load(head + channel, count) * scale : Floats{};
    }
    return Operands::join_along(terms);
  }

  template <class Query>
  void read_queries(Index first, Index count, Query query) const {
    const float scale = float(1 / (std::log(2.0) * std::sqrt(double(head_size_))));
    const Band band = band_of(first);
    const float* heads[kLanes];
    for (Index lane = 0; lane < kLanes; ++lane) heads[lane] = query(first + std::min(lane, count - 1));
    for (Index operand = 0; operand < depth_; operand += kLanes) {
      Floats square[kLanes];
      UNROLLED for (Index lane = 0; lane < kLanes; ++lane) square[lane] = read_operands(heads[lane], operand, scale);
      transpose(square);
      UNROLLED for (Index i = 0; i < kLanes; ++i) store(band.queries + (operand + i) * kBandQueries, square[i]);
    }
    store(band.peaks, splat(kMinusInfinity));
    store(band.totals, Floats{});
  }

  void read_block(const HeadKeys& head, Index first_key, Index num_keys) const {
    for (Index key = 0; key < num_keys; ++key) {
      for (Index operand = 0; operand < depth_; operand += kLanes) {
        store(keys_[key] + operand, read_operands(head.keys[first_key + key], operand, 1));
      }
    }
    for (Index key = 0; key < num_keys; key += kTerms) {
      for_vectors(head_size_, [&](Index channel, Index count) {
        Floats terms[kTerms];
        UNROLLED for (Index term = 0; term < kTerms; ++term) {
          const float* value = head.values[first_key + key + term] + channel;
          prefetch(value + head_size_);
          terms[term] = key + term < num_keys ? load(value, count) : Floats{};
        }
        store(values_[key / kTerms] + channel, Operands::join_across(terms));
      });
    }
  }

  // A query that saw no keys gives zeros.
  template <class Output>
  void write_results(Index first, Index count, bool has_keys, Output output) const {
    const Band band = band_of(first);
    const Floats scale = 1 / load(band.totals);
    float* heads[kLanes];
    for (Index lane = 0; lane < count; ++lane) heads[lane] = output(first + lane);
    for_vectors(head_size_, [&](Index channel, Index num_channels) {
      Floats square[kLanes];
      UNROLLED for (Index i = 0; i < kLanes; ++i) {
        const float* sums = band.weighted + (channel + i) * kBandQueries;
        square[i] = has_keys && i < num_channels ? load(sums) * scale : Floats{};
      }
      transpose(square);
      for (Index lane = 0; lane < count; ++lane) store(heads[lane] + channel, square[lane], num_channels);
    });
  }

  // The left side of a product: operand i of row r is `data[r * row_step + i * operand_step]`.
  struct Factors {
    const float* data;
    Index num_rows, row_step, depth, operand_step;
  };

  template <Index NumRows, Index NumVectors, class Finish>
  static ALWAYS_INLINE void multiply_rows(const Factors& left, Index first_row, const float* right, Finish finish) {
    Floats sums[NumRows][NumVectors] = {};
    const float *factors = left.data + first_row * left.row_step, *end = right + left.depth * kBandQueries;
    do {
      Floats lanes[NumVectors];
      UNROLLED for (Index v = 0; v < NumVectors; ++v) lanes[v] = load(right + v * kLanes);
      UNROLLED for (Index row = 0; row < NumRows; ++row) {
        const Floats factor = Operands::repeat(factors + row * left.row_step);
        UNROLLED for (Index v = 0; v < NumVectors; ++v) {
          sums[row][v] = Operands::add_products(factor, lanes[v], sums[row][v]);
        }
      }
      factors += left.operand_step;
    } while ((right += kBandQueries) != end);
    UNROLLED for (Index row = 0; row < NumRows; ++row) {
      const Index place = (first_row + row) * kBandQueries;
      UNROLLED for (Index v = 0; v < NumVectors; ++v) finish(place + v * kLanes, v, sums[row][v]);
    }
  }

  // Calls `finish(place, vector, sums)` for each vector of the product, with its place in rows of a band's width.
  template <Index NumVectors, class Finish>
  static ALWAYS_INLINE void multiply(const Factors& left, const float* right, Finish finish) {
    // Two tiles of 4 rows hide latency better than one of 6 and one of 2.
    Index row = 0;
    for (; row + 6 <= left.num_rows && row + 8 != left.num_rows; row += 6) {
      multiply_rows<6, NumVectors>(left, row, right, finish);
    }
    for (; row + 4 <= left.num_rows; row += 4) multiply_rows<4, NumVectors>(left, row, right, finish);
    for (; row < left.num_rows; ++row) multiply_rows<1, NumVectors>(left, row, right, finish);
  }

  // Adds the block of keys to some vectors of a band, and returns how many queries they hold.
  template <Index NumVectors>
  [[gnu::noinline]] Index absorb(const Band& band, Index num_keys, bool is_first) const {
    float *const scores = scores_, *const weighted = band.weighted;
    multiply<NumVectors>({keys_.data, num_keys, keys_.stride, depth_, 1}, band.queries,
                         [=](Index place, Index, Floats sums) { store(scores + place, sums); });
    alignas(kCacheLine) float decays[NumVectors * kLanes];
    weigh<NumVectors>(band, num_keys, decays);
    multiply<NumVectors>({values_.data, head_size_, 1, ceil_div(num_keys, kTerms), values_.stride}, scores,
                         [&](Index place, Index v, Floats sums) {
                           if (!is_first) sums = mul_add(load(weighted + place), load(decays + v * kLanes), sums);
                           store(weighted + place, sums);
                         });
    return NumVectors * kLanes;
  }

  // Turns the scores into operands of weights, and gives the factors by which earlier weights shrink.
  template <Index NumVectors>
  [[gnu::noinline]] void weigh(const Band& band, Index num_keys, float* decays) const {
    const Rows scores{scores_, kBandQueries};
    Floats peaks[NumVectors], totals[NumVectors] = {};
    UNROLLED for (Index v = 0; v < NumVectors; ++v) peaks[v] = load(band.peaks + v * kLanes);
    for (Index key = 0; key < num_keys; ++key) {
      UNROLLED for (Index v = 0; v < NumVectors; ++v) peaks[v] = max(peaks[v], load(scores[key] + v * kLanes));
    }
    if (num_keys % kTerms) std::fill_n(scores[num_keys], kBandQueries, kMinusInfinity);
    for (Index key = 0; key < num_keys; key += kTerms) {
      UNROLLED for (Index v = 0; v < NumVectors; ++v) {
        Floats terms[kTerms];
        UNROLLED for (Index term = 0; term < kTerms; ++term) {
          terms[term] = exp2_nonpositive(load(scores[key + term] + v * kLanes) - peaks[v], Operands::kExp2Fit);
        }
        const Floats weights = Operands::join_across(terms);
        store(scores[key / kTerms] + v * kLanes, weights);
        totals[v] = Operands::add_terms(weights, totals[v]);
      }
    }
    UNROLLED for (Index v = 0; v < NumVectors; ++v) {
      const Index lane = v * kLanes;
      const Floats decay = exp2_nonpositive(load(band.peaks + lane) - peaks[v], FloatOperands::kExp2Fit);
      store(decays + lane, decay);
      store(band.peaks + lane, peaks[v]);
      store(band.totals + lane, mul_add(load(band.totals + lane), decay, totals[v]));
    }
  }

  const Index head_size_;
  const Index depth_;  // operands in a head
  const Index width_;  // channels, in whole vectors
  const Rows keys_, values_;
  float* const scores_;  // [key][query of a band], followed by the bands
};

}  // namespace omnizoo
