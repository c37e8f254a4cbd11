// Attention over one block of keys, and the merging of blocks.
//
// A block's result depends on that block alone, and blocks are always merged in order. So a query's result is the
// same however queries and blocks were shared out, and whether it was fed alone or in a long chunk. Whole pages out
// of sight may be left off a block's front: they would add only zeros, and every other key keeps its lane.
#pragma once

#include <limits>

#include "mask.h"
#include "tile.h"

namespace omnizoo {

constexpr Index kPageSize = 16;
constexpr Index kBlockKeys = 128;
static_assert(kBlockKeys <= kBlockDepth && kBlockKeys % kPanelWidth == 0);

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// Up to kBlockKeys keys and values of one head, as float panels.
struct KeyBlock {
  float* data;
  Index head_size;

  static Index size(Index head_size) { return kBlockKeys * (head_size + round_up(head_size, kPanelWidth)); }

  // Where a key's first channel lies. Its next is kPanelWidth further.
  float* key(Index key) const { return data + key / kPanelWidth * head_size * kPanelWidth + key % kPanelWidth; }

  float* value(Index key, Index channel) const {
    const Index panel = channel / kPanelWidth;
    return data + kBlockKeys * head_size + (panel * kBlockKeys + key) * kPanelWidth + channel % kPanelWidth;
  }

  template <class Stored>
  ALWAYS_INLINE void write_value(Index key, const Stored* from) const {
    for_vectors(head_size, [&](Index channel, Index count) {
      store(value(key, channel), load(from + channel, count));
    });
  }

  void score(const StagedRows& queries, Index first_row, Index num_rows, Index num_keys, Rows scores) const {
    for (Index first_key = 0; first_key < num_keys; first_key += kPanelWidth) {
      for (Index channel = 0; channel < head_size; channel += kBlockDepth) {
        const float *rows = queries.at(first_row, channel), *panel = key(first_key) + channel * kPanelWidth;
        const Index depth = std::min(kBlockDepth, head_size - channel);
        multiply_tile<float>({rows, panel, depth, scores.from_column(first_key), channel > 0, {panel}}, num_rows,
                             std::min(kPanelWidth, num_keys - first_key));
      }
    }
  }

  void sum_values(Rows weights, Index num_rows, Index num_keys, Rows results) const {
    for (Index channel = 0; channel < head_size; channel += kPanelWidth) {
      const float* panel = value(0, channel);
      multiply_tile<float>({weights.data, panel, num_keys, results.from_column(channel), false, {panel}}, num_rows,
                           std::min(kPanelWidth, head_size - channel));
    }
  }
};

// One query's attention over some of its keys: the sum of values weighted by e^(score - peak), then a vector that
// holds the peak (the highest score) and the total of the weights.
struct Partial {
  float* weighted;
  Index width;  // of `weighted`, in whole panels

  static Index size(Index head_size) { return round_up(head_size, kPanelWidth) + kLanes; }

  float& peak() const { return weighted[width]; }
  float& total() const { return weighted[width + 1]; }

  void merge(const Partial& other, Index head_size) const {
    if (other.total() == 0) return;
    const Floats decay = exp_nonpositive(-abs(splat(peak() - other.peak())));
    const auto is_overtaken = splat(other.peak()) > splat(peak());
    const Floats own_scale = is_overtaken ? decay : splat(1), other_scale = is_overtaken ? splat(1) : decay;
    for (Index i = 0; i < head_size; i += kLanes) {
      store(weighted + i, mul_add(load(weighted + i), own_scale, load(other.weighted + i) * other_scale));
    }
    peak() = std::max(peak(), other.peak());
    total() = total() * own_scale[0] + other.total() * other_scale[0];
  }

  void finish(float* output, Index head_size) const {
    write_row(output, head_size, scaled(weighted, 1 / total()));
  }
};

struct Partials {
  float* data;
  Index head_size;

  Rows rows() const { return {data, Partial::size(head_size)}; }
  Partial operator[](Index row) const { return {rows()[row], round_up(head_size, kPanelWidth)}; }
  Partials from_row(Index row) const { return {rows()[row], head_size}; }
};

inline void cap_scores(Rows scores, Index num_rows, Index num_keys, float cap) {
  for (Index row = 0; row < num_rows; ++row) {
    for (float* score = scores[row]; score < scores[row] + num_keys; score += kLanes) {
      store(score, cap * tanh(load(score) / cap));
    }
  }
}

// Turns the scores in each row's sight into weights, and the rest of `num_keys` into zeros.
inline void weigh_scores(Rows scores, Index num_rows, const Sight* sights, Index num_keys, Partials results) {
  for (Index row = 0; row < num_rows; ++row) {
    std::fill_n(scores[row], sights[row].start, kMinusInfinity);
    Floats peaks = splat(kMinusInfinity);
    for_vectors(sights[row].stop, [&](Index key, Index count) {
      const Floats score = load(scores[row] + key);
      peaks = max(peaks, count == kLanes ? score : first_lanes(count) ? score : peaks);
    });
    results[row].peak() = max_of_lanes(peaks);
  }
  for (Index row = 0; row < num_rows; ++row) {
    const float peak = results[row].peak();
    float* row_scores = scores[row];
    const Index stop = sights[row].stop;
    Floats totals{};
    for_vectors(stop, [&](Index key, Index count) {
      Floats weights = exp_nonpositive(load(row_scores + key) - peak);
      if (count < kLanes) weights = first_lanes(count) ? weights : Floats{};
      store(row_scores + key, weights);
      totals += weights;
    });
    for (Index key = round_up(stop, kLanes); key < num_keys; key += kLanes) store(row_scores + key, Floats{});
    results[row].total() = sum_of_lanes(totals);
  }
}

// Attends from a tile of scaled queries, each to its sight among the block's first `num_keys`. An empty one is {0, 0}.
template <class Block>
void attend_block(const StagedRows& queries, Index first_row, Index num_rows, const Sight* sights, Index num_keys,
                  float soft_cap, const Block& block, Partials results) {
  alignas(kCacheLine) float score_memory[kTileRows * kStagedStride];
  const Rows scores{score_memory, kStagedStride};
  block.score(queries, first_row, num_rows, num_keys, scores);
  if (soft_cap) cap_scores(scores, num_rows, num_keys, soft_cap);
  weigh_scores(scores, num_rows, sights, num_keys, results);
  block.sum_values(scores, num_rows, num_keys, results.rows());
}

}  // namespace omnizoo
