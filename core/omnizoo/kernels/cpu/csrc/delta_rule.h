// The gated delta rule, token by token, so that a result does not depend on where a sequence was cut.
//
// The columns of a head's matrix never meet. So it is stored in strips, [strip][key channel][column], and each strip
// stays in the first-level cache while all the tokens pass. A slot is the matrices, then [earlier token][channel].
#pragma once

#include "batch.h"
#include "rows.h"
#include "scratch.h"
#include "team.h"

namespace omnizoo {

struct DeltaRule {
  Index num_key_heads;
  Index num_value_heads;
  Index key_size;
  Index value_size;
  Index num_taps;
  const float* convolution;  // [tap][channel]
  const float* decay_rates;
  const float* decay_biases;
  const float* norm;
  float norm_eps;

  Index group_size() const { return num_value_heads / num_key_heads; }
  Index key_width() const { return num_key_heads * key_size; }
  Index value_width() const { return num_value_heads * value_size; }
  Index num_channels() const { return 2 * key_width() + value_width(); }
};

// One layer's.
struct StateSlots {
  Rows slots;
  Index num_slots;
};

// One layer's arithmetic in one step.
struct DeltaLayer {
  // Four vectors make enough independent sums, and 32 columns of 128 channels take 16 KiB.
  static constexpr Index kStripWidth = std::min<Index>(4 * kLanes, 32);

  // What a value head does with a token. `overlap` is the product of its query and its key.
  enum Factor { kStrength, kDecay, kOverlap, kNumFactors };

  const DeltaRule& rule;
  const PagedBatch& batch;
  Rows slots;
  Rows inputs;  // the channels, then the output's gate
  Rows gates;
  Rows scratch;  // the channels after the convolution, then each value head's factors

  static Index scratch_width(const DeltaRule& rule) { return rule.num_channels() + kNumFactors * rule.num_value_heads; }

  // Where a token's values lie, and then its outputs before their norm.
  Rows values() const { return scratch.from_column(2 * rule.key_width()); }

  // Fills the scratch for one key head and its value heads.
  void prepare(Index sequence, Index token, Index key_head) const {
    const Index size = rule.key_size, group_width = rule.group_size() * rule.value_size;
    float* query = convolve(sequence, token, key_head * size, size);
    float* key = convolve(sequence, token, rule.key_width() + key_head * size, size);
    convolve(sequence, token, 2 * rule.key_width() + key_head * group_width, group_width);
    write_row(query, size, scaled(query, inverse_length(query) / std::sqrt(float(size))));
    write_row(key, size, scaled(key, inverse_length(key)));
    const float overlap = sum_of(size, multiplied(query, key));
    for (Index head = key_head * rule.group_size(); head < (key_head + 1) * rule.group_size(); ++head) {
      const float rate = softplus(gates[token][rule.num_value_heads + head] + rule.decay_biases[head]);
      float* factors = factors_of(token, head);
      factors[kStrength] = sigmoid(splat(gates[token][head]))[0];
      factors[kDecay] = exp_nonpositive(splat(-rule.decay_rates[head] * rate))[0];
      factors[kOverlap] = overlap;
    }
  }

  // Takes up to kStripWidth columns of a head through a sequence's tokens. `spare` holds them between slots.
  void scan(Index sequence, Index head, Index first_column, float* spare) const {
    const Index source = batch.state_sources[sequence], key_start = head / rule.group_size() * rule.key_size;
    for_strips<kStripWidth / kLanes>(
        std::min(kStripWidth, rule.value_size - first_column), [&](Index start, auto num_vectors, Index count) {
          constexpr Index kVectors = decltype(num_vectors)::value;
          const Index column = head * rule.value_size + first_column + start, offset = column * rule.key_size;
          const float* from = source < 0 ? spare : slots[source] + offset;
          if (source < 0) std::fill_n(spare, rule.key_size * kVectors * kLanes, 0.0f);
          for (Index token = batch.query_starts[sequence]; token < batch.query_starts[sequence + 1]; ++token) {
            const Index target = batch.state_targets[token];
            float* to = target < 0 ? spare : slots[target] + offset;
            advance<kVectors>(from, to, kVectors > 1 ? kLanes : count, scratch[token] + key_start,
                              values()[token] + column, factors_of(token, head));
            from = to;
          }
        });
  }

  // `output` may be the token's values.
  void finish(Index token, float* output) const {
    for (Index column = 0; column < rule.value_width(); column += rule.value_size) {
      const auto normed = rms_normed(values()[token] + column, rule.value_size, rule.norm, rule.norm_eps);
      const auto gate = activated(inputs[token] + rule.num_channels() + column, Activation::kSilu);
      write_row(output + column, rule.value_size,
                [&](Index start, Index count) { return normed(start, count) * gate(start, count); });
    }
  }

 private:
  static constexpr float kUnitEps = 1e-6f;  // as in delta_rule.py
  static constexpr Index kLineFloats = kCacheLine / sizeof(float);

  static float softplus(float x) { return std::max(x, 0.0f) + std::log1p(exp_nonpositive(-abs(splat(x)))[0]); }

  float inverse_length(const float* x) const {
    return 1 / std::sqrt(sum_of(rule.key_size, multiplied(x, x)) + kUnitEps);
  }

  float* factors_of(Index token, Index head) const { return scratch[token] + rule.num_channels() + kNumFactors * head; }

  float* earlier_inputs(Index slot, Index index) const {
    return slots[slot] + rule.value_width() * rule.key_size + index * rule.num_channels();
  }

  // What a tap reads for a token. Null stands for the zeros before the sequence's start.
  const float* input_of(Index sequence, Index token, Index tap) const {
    const Index row = token - (rule.num_taps - 1 - tap), num_missing = batch.query_starts[sequence] - row;
    if (num_missing <= 0) return inputs[row];
    const Index source = batch.state_sources[sequence];
    return source < 0 ? nullptr : earlier_inputs(source, rule.num_taps - 1 - num_missing);
  }

  // Also leaves these channels of the latest inputs in the token's target.
  float* convolve(Index sequence, Index token, Index channel, Index width) const {
    const Index target = batch.state_targets[token];
    float* sums = scratch[token] + channel;
    std::fill_n(sums, width, 0.0f);
    for (Index tap = 0; tap < rule.num_taps; ++tap) {
      const float *row = input_of(sequence, token, tap), *weights = rule.convolution + tap * rule.num_channels();
      const auto input = [&](Index start, Index count) { return row ? load(row + channel + start, count) : Floats{}; };
      write_row(sums, width, [&](Index start, Index count) {
        return mul_add(input(start, count), load(weights + channel + start, count), load(sums + start, count));
      });
      if (target >= 0 && tap > 0) write_row(earlier_inputs(target, tap - 1) + channel, width, input);
    }
    write_row(sums, width, activated(sums, Activation::kSilu));
    return sums;
  }

  // Moves a strip on by one token, and replaces its values by the outputs. `to` may be `from`.
  //
  // The query reads the old strip beside the key, and the overlap adds what it would have read of the update.
  template <Index NumVectors>
  ALWAYS_INLINE void advance(const float* from, float* to, Index count, const float* query, float* values,
                             const float* factors) const {
    const Index key_size = rule.key_size, stride = NumVectors * count;
    const float* key = query + rule.key_width();
    const Floats decay = splat(factors[kDecay]);
    // Tokens lie too far apart for the processor to guess the next.
    for (Index i = 0; i < key_size; i += kLineFloats) {
      prefetch(query + scratch.stride + i);
      prefetch(key + scratch.stride + i);
    }
    for (Index i = 0; i < stride; i += kLineFloats) prefetch(values + scratch.stride + i);

    // In decoding, the first pass fetches what the second writes, and the second fetches the next strip.
    Floats by_key[NumVectors] = {}, by_query[NumVectors] = {}, errors[NumVectors];
    for (Index i = 0; i < key_size; ++i) {
      UNROLLED for (Index v = 0; v < NumVectors; ++v) {
        if (v * kLanes % kLineFloats == 0) prefetch(to + i * stride + v * kLanes);
        const Floats state = load(from + i * stride + v * kLanes, count);
        by_key[v] = mul_add(state, splat(key[i]), by_key[v]);
        by_query[v] = mul_add(state, splat(query[i]), by_query[v]);
      }
    }
    UNROLLED for (Index v = 0; v < NumVectors; ++v) {
      errors[v] = (load(values + v * kLanes, count) - decay * by_key[v]) * factors[kStrength];
      store(values + v * kLanes, mul_add(errors[v], splat(factors[kOverlap]), decay * by_query[v]), count);
    }
    for (Index i = 0; i < key_size; ++i) {
      const Floats weight = splat(key[i]);
      UNROLLED for (Index v = 0; v < NumVectors; ++v) {
        const Index at = i * stride + v * kLanes;
        if (v * kLanes % kLineFloats == 0) prefetch(from + key_size * stride + at);
        store(to + at, mul_add(weight, errors[v], decay * load(from + at, count)), count);
      }
    }
  }
};

// A checked batch, with working memory. One plan serves every layer of a step that it fits.
class Recurrence {
 public:
  Recurrence(Index num_threads, const DeltaRule& rule, const PagedBatch& batch, const StateSlots& states)
      : key_size_(rule.key_size),
        num_slots_(states.num_slots),
        spares_(num_threads * key_size_ * DeltaLayer::kStripWidth) {
    check_query_starts(batch);
    check_slots(batch);
    for (Index sequence = 0; sequence < batch.num_sequences; ++sequence) {
      sequences_.resize(batch.query_starts[sequence + 1], sequence);
    }
  }

  bool fits(const DeltaRule& rule, const StateSlots& states) const {
    return rule.key_size == key_size_ && states.num_slots == num_slots_;
  }

  void run(Worker& worker, const DeltaLayer& layer, Rows output) const {
    const DeltaRule& rule = layer.rule;
    const Index num_tokens = layer.batch.num_tokens, num_strips = ceil_div(rule.value_size, DeltaLayer::kStripWidth);
    worker.for_each(num_tokens * rule.num_key_heads, [&](Index item) {
      const Index token = item / rule.num_key_heads;
      layer.prepare(sequences_[token], token, item % rule.num_key_heads);
    });
    float* spare = spares_.data() + worker.id() * key_size_ * DeltaLayer::kStripWidth;
    worker.for_each(layer.batch.num_sequences * rule.num_value_heads * num_strips, [&](Index item) {
      const Index head = item / num_strips, column = item % num_strips * DeltaLayer::kStripWidth;
      layer.scan(head / rule.num_value_heads, head % rule.num_value_heads, column, spare);
    });
    worker.for_each(num_tokens, [&](Index token) { layer.finish(token, output[token]); });
  }

 private:
  void check_slots(const PagedBatch& batch) const {
    const int32_t *sources = batch.state_sources, *targets = batch.state_targets;
    require(batch.num_sequences == 0 || (sources && targets), "a delta net needs state_sources and state_targets");
    require(all_below(sources, batch.num_sequences, num_slots_, -1), "state_sources must be slots of the states or -1");
    require(all_below(targets, batch.num_tokens, num_slots_, -1), "state_targets must be slots of the states or -1");
    std::vector<bool> is_used(num_slots_ + 1);  // from -1 on
    for (Index sequence = 0; sequence < batch.num_sequences; ++sequence) is_used[sources[sequence] + 1] = true;
    for (Index token = 0; token < batch.num_tokens; ++token) {
      const Index target = targets[token];
      require(target < 0 || !is_used[target + 1], "state_targets must differ from each other and from state_sources");
      is_used[target + 1] = true;
    }
  }

  const Index key_size_;
  const Index num_slots_;
  const Scratch spares_;
  std::vector<Index> sequences_;  // of each token
};

}  // namespace omnizoo
