// Attention in which every query sees every key, as in an encoder.
//
// Each query has a vector lane to itself, from its scores to its result. So the softmax never combines lanes, no head
// size needs padding, and a query's result does not depend on the others.
#pragma once

#include "softmax.h"
#include "unmasked_reading.h"

namespace omnizoo {

template <class Operands>
class UnmaskedAttention {
 public:
  static Index memory_size(Index num_queries, Index head_size) {
    return reader_size(head_size) + kKeys * kBandQueries + round_up(num_queries, kBandQueries) * band_rows(head_size);
  }

  UnmaskedAttention(float* memory, Index head_size) : head_size_(head_size), memory_(memory) {}

  // `query(i)` and `output(i)` give the place of a query and of its result.
  template <class Query, class Output>
  void run(Index num_queries, Query query, const HeadKeys& head, Output output) const {
    const HeadReader<Operands> reader(memory_, head_size_, head);
    for (Index first = 0; first < num_queries; first += kLanes) {
      const Band band = band_of(first);
      const float* heads[kLanes];
      for (Index lane = 0; lane < kLanes; ++lane) heads[lane] = query(std::min(first + lane, num_queries - 1));
      for (Index row = first + kLanes; row < std::min(first + 2 * kLanes, num_queries); ++row) fetch(query(row));
      store(band.scales, reader.read_queries(heads, {band.queries, kBandQueries}));
      store(band.peaks, splat(kMinusInfinity));
      store(band.levels, splat(kMinusInfinity));
      store(band.totals, Floats{});
    }
    for (Index key = 0; key < head.num_keys; key += kKeys) {
      const BlockFactors block = reader.read_block(key, std::min(kKeys, head.num_keys - key));
      const Index next = key + kKeys, num_next = std::clamp<Index>(head.num_keys - next, 0, kKeys);
      for (Index first = 0, fetched = 0; first < num_queries;) {
        // Each band fetches its share of the next block.
        for (; fetched * num_queries < (first + kBandQueries) * num_next && fetched < num_next; ++fetched) {
          fetch(head.keys[next + fetched]);
          fetch(head.values[next + fetched]);
        }
        const Index num_vectors = ceil_div(num_queries - first, kLanes);
        if (num_vectors >= kBandVectors) {
          first += absorb<kBandVectors>(band_of(first), block, key == 0);
        } else if (num_vectors >= 2) {
          first += absorb<2>(band_of(first), block, key == 0);
        } else {
          first += absorb<1>(band_of(first), block, key == 0);
        }
      }
    }
    for (Index first = 0; first < num_queries; first += kLanes) {
      write_results(first, std::min(kLanes, num_queries - first), head.num_keys > 0, reader, output);
    }
  }

 private:
  static constexpr Index kTerms = Operands::kTerms, kKeys = Operands::kKeys;
  static constexpr bool kIsInteger = std::is_same_v<Operands, IntegerOperands>;
  // Weights in 8 bits need a level near their own block's highest score. One this far below the peak adds nothing.
  static constexpr float kMaxDrop = kIsInteger ? 24 : 0;

  // The state of kBandQueries queries, in rows of that width.
  struct Band {
    float* scales;    // of the scores
    float* peaks;     // the highest score so far
    float* levels;    // a weight is 2^(score - level)
    float* totals;    // of the weights
    float* weighted;  // a row for each channel
    float* queries;   // a row for each operand
  };

  static Index band_rows(Index head_size) { return 4 + 2 * round_up(head_size, 16); }

  // [key][query of a band], followed by the bands.
  Rows scores() const { return {memory_ + reader_size(head_size_), kBandQueries}; }

  Band band_of(Index query) const {
    const Index first_row = kKeys + query / kBandQueries * band_rows(head_size_);
    const Rows rows = scores().from_row(first_row).from_column(query % kBandQueries);
    return {rows[0], rows[1], rows[2], rows[3], rows[4], rows[4 + head_size_]};
  }

  // A head's rows lie far apart, so the processor cannot guess them.
  ALWAYS_INLINE void fetch(const float* row) const {
    for (Index channel = 0; channel < head_size_; channel += kCacheLine / sizeof(float)) prefetch(row + channel);
  }

  // A query that saw no keys gives zeros.
  template <class Output>
  void write_results(Index first, Index count, bool has_keys, const HeadReader<Operands>& reader, Output output) const {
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
      const Floats centre = reader.centre_of_values(channel);
      for (Index lane = 0; lane < count; ++lane) store(heads[lane] + channel, square[lane] + centre, num_channels);
    });
  }

  template <Index NumRows, Index NumVectors, class Finish>
  static ALWAYS_INLINE void multiply_rows(const Factors& left, Index first_row, const float* right, Finish finish) {
    std::conditional_t<kIsInteger, Words, Floats> sums[NumRows][NumVectors] = {};
    if constexpr (kIsInteger) {
      UNROLLED for (Index row = 0; row < NumRows; ++row) {
        UNROLLED for (Index v = 0; v < NumVectors; ++v) sums[row][v] = splat_word(left.starts + first_row + row);
      }
    }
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
      const float scale = kIsInteger ? left.scales[first_row + row] : 1;
      UNROLLED for (Index v = 0; v < NumVectors; ++v) {
        finish(place + v * kLanes, v, kIsInteger ? to_floats(Ints(sums[row][v])) * scale : Floats(sums[row][v]));
      }
    }
  }

  // Calls `finish(place, vector, sums)` for each vector of the product, with its place in rows of a band's width.
  template <Index NumVectors, class Finish>
  static ALWAYS_INLINE void multiply(const Factors left, const float* right, Finish finish) {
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
  [[gnu::noinline]] Index absorb(const Band& band, const BlockFactors& block, bool is_first) const {
    float *const scores = this->scores().data, *const weighted = band.weighted;
    multiply<NumVectors>(block.keys, band.queries,
                         [=](Index place, Index, Floats sums) { store(scores + place, sums); });
    alignas(kCacheLine) float rescales[NumVectors * kLanes];
    weigh<NumVectors>(band, block.keys.num_rows, rescales);
    multiply<NumVectors>(block.values, scores, [&](Index place, Index v, Floats sums) {
      if (!is_first) sums = mul_add(load(weighted + place), load(rescales + v * kLanes), sums);
      store(weighted + place, sums);
    });
    return NumVectors * kLanes;
  }

  // Turns the scores into operands of weights, and gives the factors that bring earlier weights to their level.
  template <Index NumVectors>
  [[gnu::noinline]] void weigh(const Band& band, Index num_keys, float* rescales) const {
    const Rows scores = this->scores();
    Floats scales[NumVectors], levels[NumVectors], totals[NumVectors] = {};
    UNROLLED for (Index v = 0; v < NumVectors; ++v) {
      scales[v] = kIsInteger ? load(band.scales + v * kLanes) : splat(1);
      levels[v] = splat(kMinusInfinity);
    }
    for (Index key = 0; key < num_keys; ++key) {
      UNROLLED for (Index v = 0; v < NumVectors; ++v) levels[v] = max(levels[v], load(scores[key] + v * kLanes));
    }
    UNROLLED for (Index v = 0; v < NumVectors; ++v) {
      const Floats peak = max(load(band.peaks + v * kLanes), levels[v]);
      store(band.peaks + v * kLanes, peak);
      levels[v] = max(levels[v], peak - kMaxDrop / scales[v]);
    }
    std::fill(scores[num_keys], scores[round_up(num_keys, kTerms)], kMinusInfinity);
    for (Index key = 0; key < num_keys; key += kTerms) {
      UNROLLED for (Index v = 0; v < NumVectors; ++v) {
        Floats terms[kTerms];
        UNROLLED for (Index term = 0; term < kTerms; ++term) {
          const Floats below = load(scores[key + term] + v * kLanes) - levels[v];
          terms[term] = exp2(kIsInteger ? below * scales[v] : below, Operands::kExp2Fit);
        }
        const Floats weights = Operands::join_across(terms);
        store(scores[key / kTerms] + v * kLanes, weights);
        if constexpr (kIsInteger) {  // so that what rounding takes from the weights goes to the values' centre
          totals[v] += terms[0] + terms[1] + (terms[2] + terms[3]);
        } else {
          totals[v] = Operands::add_terms(weights, totals[v]);
        }
      }
    }
    UNROLLED for (Index v = 0; v < NumVectors; ++v) {
      const Index lane = v * kLanes;
      const Floats rescale = exp2((load(band.levels + lane) - levels[v]) * scales[v], FloatOperands::kExp2Fit);
      store(rescales + lane, rescale);
      store(band.levels + lane, levels[v]);
      store(band.totals + lane, mul_add(load(band.totals + lane), rescale, totals[v]));
    }
  }

  const Index head_size_;
  float* const memory_;
};

}  // namespace omnizoo
