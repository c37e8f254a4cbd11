// How encoder attention turns its inputs into operands: queries once, and keys and values block by block.
#pragma once

#include <cmath>

#include "operands.h"

namespace omnizoo {

constexpr Index kBandVectors = kRegisters / 8, kBandQueries = kBandVectors * kLanes;

// The keys and values of one head.
struct HeadKeys {
  Rows keys, values;
  Index num_keys;
};

// The left side of a product: operand i of row r is `data[r * row_step + i * operand_step]`.
struct Factors {
  const float* data;
  Index num_rows, row_step, depth, operand_step;
  // For integers: each row's sums begin at its start, which cancels the other side's offset, and end times its scale.
  const float *starts = nullptr, *scales = nullptr;
};

struct BlockFactors {
  Factors keys, values;
};

// Floats of working memory, for any operands.
static_assert(IntegerOperands::kKeys <= FloatOperands::kKeys);
constexpr Index reader_size(Index head_size) { return 2 * FloatOperands::kKeys * round_up(head_size, 16); }

// With it, scores are powers of two.
inline float score_scale(Index head_size) { return float(1 / (std::log(2.0) * std::sqrt(double(head_size)))); }

template <class Operands>
class HeadReader {
 public:
  HeadReader(float* memory, Index head_size, const HeadKeys& head)
      : head_(head),
        head_size_(head_size),
        depth_(ceil_div(head_size, kTerms)),
        keys_{memory, round_up(depth_, kLanes)},
        values_{memory + reader_size(head_size) / 2, round_up(head_size, kLanes)} {}

  // Gives each query a lane of `to`, and returns what its scores are still to be multiplied by.
  Floats read_queries(const float* const (&heads)[kLanes], Rows to) const {
    const float scale = score_scale(head_size_);
    for (Index operand = 0; operand < depth_; operand += kLanes) {
      Floats square[kLanes];
      UNROLLED for (Index lane = 0; lane < kLanes; ++lane) square[lane] = read_operands(heads[lane], operand, scale);
      transpose(square);
      UNROLLED for (Index i = 0; i < kLanes; ++i) store(to[operand + i], square[i]);
    }
    return splat(1);
  }

  BlockFactors read_block(Index first_key, Index num_keys) const {
    for (Index key = 0; key < num_keys; ++key) {
      for (Index operand = 0; operand < depth_; operand += kLanes) {
        store(keys_[key] + operand, read_operands(head_.keys[first_key + key], operand, 1));
      }
    }
    for (Index key = 0; key < num_keys; key += kTerms) {
      for_vectors(head_size_, [&](Index channel, Index count) {
        Floats terms[kTerms];
        UNROLLED for (Index term = 0; term < kTerms; ++term) {
          const float* value = head_.values[first_key + key + term] + channel;
          terms[term] = key + term < num_keys ? load(value, count) : Floats{};
        }
        store(values_[key / kTerms] + channel, Operands::join_across(terms));
      });
    }
    return {{keys_.data, num_keys, keys_.stride, depth_, 1},
            {values_.data, head_size_, 1, ceil_div(num_keys, kTerms), values_.stride}};
  }

  // What has been taken from every value.
  Floats centre_of_values(Index) const { return Floats{}; }

 private:
  static constexpr Index kTerms = Operands::kTerms;

  // A vector of a head's operands.
  ALWAYS_INLINE Floats read_operands(const float* head, Index first_operand, float scale) const {
    Floats terms[kTerms];
    UNROLLED for (Index term = 0; term < kTerms; ++term) {
      const Index channel = first_operand * kTerms + term * kLanes;
      const Index count = std::min(kLanes, head_size_ - channel);
      terms[term] = count > 0 ? load(head + channel, count) * scale : Floats{};
    }
    return Operands::join_along(terms);
  }

  const HeadKeys head_;
  const Index head_size_;
  const Index depth_;  // operands in a head
  const Rows keys_, values_;
};

// Each query and key has a scale, and so has each channel of a block's values. Two changes leave the result as it is,
// and make the rounding finer: keys and values are centred, and queries and keys are rotated, which spreads outliers.
template <>
class HeadReader<IntegerOperands> {
 public:
  HeadReader(float* memory, Index head_size, const HeadKeys& head)
      : head_(head),
        head_size_(head_size),
        width_(round_up(head_size, 16)),
        depth_(round_up(head_size, kRotated) / kTerms),
        keys_{memory, kKeys},
        values_{keys_[width_ / kTerms + 2], width_},
        key_centre_(values_[kKeys / kTerms + 2]),
        value_centre_(key_centre_ + width_),
        terms_(value_centre_ + width_) {
    find_centre(head.keys, key_centre_);
    find_centre(head.values, value_centre_);
  }

  Floats centre_of_values(Index channel) const { return load(value_centre_ + channel); }

  Floats read_queries(const float* const (&heads)[kLanes], Rows to) const {
    const uint32_t offsets = kWeightOffset ? kQuadOffsets : 0;
    return round_heads(heads, false, to, offsets).scales * (score_scale(head_size_) / kRotated);
  }

  BlockFactors read_block(Index first_key, Index num_keys) const {
    float *key_starts = keys_[depth_], *key_scales = keys_[depth_ + 1];
    for (Index key = 0; key < num_keys; key += kLanes) {
      const float* heads[kLanes];
      for (Index i = 0; i < kLanes; ++i) heads[i] = head_.keys[first_key + std::min(key + i, num_keys - 1)];
      const Rounded rounded = round_heads(heads, true, keys_.from_column(key), 0);
      store_words(key_starts + key, rounded.totals * -kWeightOffset);
      store(key_scales + key, rounded.scales);
    }
    const Index depth = ceil_div(num_keys, kTerms);
    float *value_starts = values_[depth], *value_scales = values_[depth + 1];
    for_vectors(head_size_, [&](Index channel, Index count) {
      const Floats centre = centre_of_values(channel);
      Floats largest{};
      for (Index key = 0; key < depth * kTerms; ++key) {
        const Floats value = key < num_keys ? load(head_.values[first_key + key] + channel, count) - centre : Floats{};
        store(terms_ + key * kLanes, value);
        largest = larger(largest, abs(value));
      }
      const Rounded rounded = IntegerOperands::round(terms_, depth, largest, values_.from_column(channel), 0);
      store_words(value_starts + channel, rounded.totals * (128 - kWeightOffset));
      store(value_scales + channel, rounded.scales);
    });
    return {{keys_.data, num_keys, 1, depth_, kKeys, key_starts, key_scales},
            {values_.data, head_size_, 1, depth, width_, value_starts, value_scales}};
  }

 private:
  using Rounded = IntegerOperands::Rounded;
  static constexpr Index kTerms = IntegerOperands::kTerms, kKeys = IntegerOperands::kKeys;
  // Channels that are rotated together. Every published head size is a multiple.
  static constexpr Index kRotated = 8;
  static constexpr Index kCentreRows = 32;

  // Any centre is exact, so the mean of a few rows will do. An odd step does not follow one column of a picture.
  void find_centre(Rows rows, float* centre) const {
    const Index step = head_.num_keys / kCentreRows | 1, num_rows = ceil_div(head_.num_keys, step);
    for_vectors(head_size_, [&](Index channel, Index count) {
      Floats sum{};
      for (Index row = 0; row < num_rows; ++row) sum += load(rows[row * step] + channel, count);
      store(centre + channel, sum / float(std::max<Index>(num_rows, 1)));
    });
  }

  // Gives each head a lane of `to`.
  Rounded round_heads(const float* const (&heads)[kLanes], bool are_keys, Rows to, uint32_t offsets) const {
    std::fill(terms_ + head_size_ * kLanes, terms_ + depth_ * kTerms * kLanes, 0.0f);
    for_vectors(head_size_, [&](Index channel, Index count) {
      const Floats centre = are_keys ? load(key_centre_ + channel) : Floats{};
      Floats square[kLanes];
      UNROLLED for (Index lane = 0; lane < kLanes; ++lane) square[lane] = load(heads[lane] + channel, count) - centre;
      transpose(square);
      UNROLLED for (Index i = 0; i < kLanes; ++i) store(terms_ + (channel + i) * kLanes, square[i]);
    });
    Floats largest{};
    for (float* terms = terms_; terms < terms_ + depth_ * kTerms * kLanes; terms += kRotated * kLanes) {
      Floats x[kRotated];
      UNROLLED for (Index i = 0; i < kRotated; ++i) x[i] = load(terms + i * kLanes);
      butterflies_across(x);
      UNROLLED for (Index i = 0; i < kRotated; ++i) {
        store(terms + i * kLanes, x[i]);
        largest = larger(largest, abs(x[i]));
      }
    }
    return IntegerOperands::round(terms_, depth_, largest, to, offsets);
  }

  const HeadKeys head_;
  const Index head_size_;
  const Index width_;
  const Index depth_;
  const Rows keys_, values_;  // each [operand][key or channel], then the starts and the scales
  float *const key_centre_, *const value_centre_;
  float* const terms_;  // vectors on their way to being rounded
};

}  // namespace omnizoo
