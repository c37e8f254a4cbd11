// Operations on one row of activations.
//
// Most return a lazy row: a function from (start, count) to one vector of the result. Its consumer decides where the
// values go, so a norm or a gate can feed a product without a copy in between.
#pragma once

#include <cmath>

#include "formats.h"
#include "functions.h"

namespace omnizoo {

// Rows whose values are contiguous. With several heads, a row is a token's heads, one after another.
struct Rows {
  float* data;
  Index stride;

  float* operator[](Index row) const { return data + row * stride; }
  Rows from_row(Index row) const { return {(*this)[row], stride}; }
  Rows from_column(Index column) const { return {data + column, stride}; }
};

template <class Stored, class LazyRow>
ALWAYS_INLINE void write_row(Stored* to, Index width, LazyRow row) {
  for_vectors(width, [&](Index start, Index count) { store(to + start, row(start, count), count); });
}

template <class LazyRow>
ALWAYS_INLINE float sum_of(Index width, LazyRow row) {
  Floats sums{};
  for_vectors(width, [&](Index start, Index count) { sums += first_lanes(count) ? row(start, count) : Floats{}; });
  return sum_of_lanes(sums);
}

template <class LazyRow>
ALWAYS_INLINE float mean_of(Index width, LazyRow row) {
  return sum_of(width, row) / float(width);
}

template <class LazyRow>
ALWAYS_INLINE float inverse_rms(Index width, float eps, LazyRow row) {
  const auto squares = [&](Index start, Index count) { return row(start, count) * row(start, count); };
  return 1 / std::sqrt(mean_of(width, squares) + eps);
}

template <class Stored>
inline auto values_of(const Stored* x) {
  return [=](Index start, Index count) { return load(x + start, count); };
}

inline auto scaled(const float* x, float scale) {
  return [=](Index start, Index count) { return load(x + start, count) * scale; };
}

inline auto multiplied(const float* x, const float* y) {
  return [=](Index start, Index count) { return load(x + start, count) * load(y + start, count); };
}

template <class LazyRow>
inline auto added(const float* x, LazyRow row) {
  return [=](Index start, Index count) { return load(x + start, count) + row(start, count); };
}

inline auto activated(const float* x, Activation activation) {
  return [=](Index start, Index count) { return activate(activation, load(x + start, count)); };
}

// `x` holds the gate and then the values, each `width` long.
inline auto gated(const float* x, Index width, Activation activation) {
  return [=](Index start, Index count) {
    return activate(activation, load(x + start, count)) * load(x + width + start, count);
  };
}

inline auto sigmoid_gated(const float* x, const float* gate) {
  return [=](Index start, Index count) { return load(x + start, count) * sigmoid(load(gate + start, count)); };
}

inline auto sigmoid_gated(const float* x, float gate) { return scaled(x, sigmoid(splat(gate))[0]); }

inline auto rms_normed(const float* x, Index width, const float* weight, float eps) {
  const float scale = inverse_rms(width, eps, values_of(x));
  return [=](Index start, Index count) { return load(x + start, count) * scale * load(weight + start, count); };
}

inline auto layer_normed(const float* x, Index width, const float* weight, const float* bias, float eps) {
  const float mean = mean_of(width, values_of(x));
  const auto centred = [=](Index start, Index count) { return load(x + start, count) - mean; };
  const float scale = inverse_rms(width, eps, centred);
  return [=](Index start, Index count) {
    return mul_add(centred(start, count) * scale, load(weight + start, count), load(bias + start, count));
  };
}

struct Rotation {
  const float* cos;  // [tokens][num_pairs], like sin
  const float* sin;
  Index num_pairs;
  bool is_interleaved;
};

inline void rotate_head(float* head, const Rotation& rotation, Index token) {
  const Index num_pairs = rotation.num_pairs;
  const float *cosines = rotation.cos + token * num_pairs, *sines = rotation.sin + token * num_pairs;
  if (rotation.is_interleaved) {
    for (Index pair = 0; pair < num_pairs; ++pair) {  // the compiler vectorises this, shuffles included
      const float u = head[2 * pair], v = head[2 * pair + 1], cos = cosines[pair], sin = sines[pair];
      head[2 * pair] = u * cos - v * sin;
      head[2 * pair + 1] = v * cos + u * sin;
    }
    return;
  }
  for_vectors(num_pairs, [&](Index pair, Index count) {
    const Floats u = load(head + pair, count), v = load(head + num_pairs + pair, count);
    const Floats cos = load(cosines + pair, count), sin = load(sines + pair, count);
    store(head + pair, u * cos - v * sin, count);
    store(head + num_pairs + pair, v * cos + u * sin, count);
  });
}

}  // namespace omnizoo
