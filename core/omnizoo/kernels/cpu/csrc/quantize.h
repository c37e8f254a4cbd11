// Rounding rows to whole numbers, exactly as quantization.py does.
#pragma once

#include "dots.h"

namespace omnizoo {

constexpr Index kRotationBlock = 64;
constexpr Index kInt4Group = 16;
constexpr float kMaxInt8 = 127, kMaxInt4Step = 15;

template <size_t Distance = 1, size_t... Lane>
ALWAYS_INLINE Floats butterflies(Floats x, std::index_sequence<Lane...> lanes) {
  if constexpr (Distance == kLanes) {
    return x;
  } else {
    const Floats signs{(Lane & Distance ? -1.0f : 1.0f)...};
    return butterflies<2 * Distance>(mul_add(x, signs, shuffle<(Lane ^ Distance)...>(x, x)), lanes);
  }
}

// The same between vectors, lane by lane.
template <Index NumVectors>
ALWAYS_INLINE void butterflies_across(Floats (&x)[NumVectors]) {
  UNROLLED for (Index round = 0; round < __builtin_ctz(NumVectors); ++round) {
    const Index distance = 1 << round;
    UNROLLED for (Index v = 0; v < NumVectors; ++v) {
      if (v & distance) continue;
      const Floats first = x[v], second = x[v + distance];
      x[v] = first + second;
      x[v + distance] = first - second;
    }
  }
}

// Of two magnitudes. Compared as integers, NaN is the largest.
constexpr auto larger = [](Floats a, Floats b) { return Floats(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); };

// Multiplies whole blocks by the orthonormal Hadamard matrix, and returns the largest magnitude, or NaN.
inline float rotate_blocks(float* row, Index width) {
  constexpr Index kVectors = kRotationBlock / kLanes;
  Floats largest = splat(1e-30f);
  for (float* block = row; block < row + width; block += kRotationBlock) {
    Floats x[kVectors];
    UNROLLED for (Index v = 0; v < kVectors; ++v) x[v] = butterflies(load(block + v * kLanes), Lanes{});
    butterflies_across(x);
    UNROLLED for (Index v = 0; v < kVectors; ++v) {
      store(block + v * kLanes, x[v] * 0.125f);
      largest = larger(largest, abs(x[v] * 0.125f));
    }
  }
  return reduce(largest, larger, Lanes{});
}

// Pads a lazy row with zeros to whole blocks, and rotates it. `scales` may be null.
template <class LazyRow>
float write_rotated(float* to, Index width, LazyRow values, const float* scales = nullptr) {
  const Index padded = round_up(width, kRotationBlock);
  for_vectors(width, [&](Index start, Index count) { store(to + start, values(start, count), count); });
  for (Index i = 0; scales && i < width; ++i) to[i] *= scales[i];
  std::fill(to + width, to + padded, 0.0f);
  return rotate_blocks(to, padded);
}

// Adding this rounds to a whole number, ties to even, and leaves that number in the lowest bits.
constexpr float kWholeNumberShift = 0x1.8p23f;

ALWAYS_INLINE Floats nearest_whole(Floats x) { return x + kWholeNumberShift - kWholeNumberShift; }
ALWAYS_INLINE Words nearest_integer(Floats x) { return Words(x + kWholeNumberShift) - Words(splat(kWholeNumberShift)); }

ALWAYS_INLINE Floats clamped(Floats x, float lowest, float highest) {
  x = max(x, splat(lowest));
  return x < highest ? x : splat(highest);
}

ALWAYS_INLINE void store_integers(StagedInteger* to, Words x) {
#if defined(OMNIZOO_VNNI)
  store_bytes(to, x);
#else
  using Narrow = StagedInteger __attribute__((vector_size(sizeof(StagedInteger) * kLanes)));
  const Narrow narrow = __builtin_convertvector(Ints(x), Narrow);
  std::memcpy(to, &narrow, sizeof(narrow));
#endif
}

ALWAYS_INLINE Floats int4_levels(Floats x, Floats steps) { return clamped(nearest_whole(x * (1 / steps)), -8, 7); }

// Each lane holds a group. Of four steps near the one that puts its extreme at level -8, the first with the least
// squared error.
inline Floats best_int4_steps(const Floats* group) {
  Floats highest = group[0], deepest = -group[0];
  for (Index i = 1; i < kInt4Group; ++i) {
    highest = max(highest, group[i]);
    deepest = max(deepest, -group[i]);
  }
  const Floats sign = highest > deepest ? splat(-1) : splat(1);
  const Floats nearest = nearest_whole(max(highest, deepest) / 8);
  Floats best = sign, least_error = splat(__builtin_inff());
  for (const float change : {-1, 0, 1, 2}) {
    const Floats steps = sign * clamped(nearest + change, 1, kMaxInt4Step);
    Floats error{};
    for (Index i = 0; i < kInt4Group; ++i) {
      const Floats miss = mul_add(int4_levels(group[i], steps), -steps, group[i]);
      error = mul_add(miss, miss, error);
    }
    best = error < least_error ? steps : best;
    least_error = error < least_error ? error : least_error;
  }
  return best;
}

}  // namespace omnizoo
