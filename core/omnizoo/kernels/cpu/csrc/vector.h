// One register of floats. This file, formats.h and dots.h hide what differs between instruction sets.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(OMNIZOO_AVX512) || defined(OMNIZOO_AVX2)
#include <immintrin.h>
#elif defined(OMNIZOO_NEON)
#include <arm_neon.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace omnizoo {

using Index = int64_t;

#if defined(OMNIZOO_AVX512)
constexpr Index kLanes = 16, kRegisters = 32;
#elif defined(OMNIZOO_AVX2)
constexpr Index kLanes = 8, kRegisters = 16;
#elif defined(OMNIZOO_NEON)
constexpr Index kLanes = 4, kRegisters = 32;
#else
constexpr Index kLanes = 4, kRegisters = 16;
#endif

constexpr Index kCacheLine = 64;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Lanes = std::make_index_sequence<kLanes>;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

ALWAYS_INLINE Floats splat(float x) { return x - Floats{}; }
ALWAYS_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
ALWAYS_INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7fffffff); }

// a * b + c. The build forbids implicit fusing, so a value rounds alike in every loop that computes it.
ALWAYS_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
#if defined(OMNIZOO_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(OMNIZOO_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(OMNIZOO_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

template <size_t... Lane>
ALWAYS_INLINE Floats lane_numbers(std::index_sequence<Lane...>) {
  return Floats{float(Lane)...};
}

// All bits set in the first `count` lanes.
ALWAYS_INLINE auto first_lanes(Index count) { return lane_numbers(Lanes{}) < float(count); }

// Reads `count` values, and leaves zero in the other lanes.
ALWAYS_INLINE Floats load(const float* from, Index count = kLanes) {
#if defined(OMNIZOO_AVX512)
  if (count < kLanes) return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(OMNIZOO_AVX2)
  if (count < kLanes) return _mm256_maskload_ps(from, __m256i(first_lanes(count)));
#endif
  Floats x{};
  std::memcpy(&x, from, count * sizeof(float));
  return x;
}

ALWAYS_INLINE void store(float* to, Floats x, Index count = kLanes) {
#if defined(OMNIZOO_AVX512)
  if (count < kLanes) return _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
#elif defined(OMNIZOO_AVX2)
  if (count < kLanes) return _mm256_maskstore_ps(to, __m256i(first_lanes(count)), x);
#endif
  std::memcpy(to, &x, count * sizeof(float));
}

// Calls `visit(start, count)` for each vector of a row. Only the last may be partial.
template <class Visit>
ALWAYS_INLINE void for_vectors(Index width, Visit visit) {
  Index start = 0;
  for (; start + kLanes <= width; start += kLanes) visit(start, kLanes);
  if (start < width) visit(start, (width - start) & (kLanes - 1));
}

// Calls `visit(start, num_vectors, count)` for the widest strips that fit. Only a lone vector has `count` < kLanes.
template <Index NumVectors, class Visit>
ALWAYS_INLINE void for_strips(Index width, Visit visit, Index start = 0) {
  for (; width - start >= (NumVectors == 1 ? 1 : NumVectors * kLanes); start += NumVectors * kLanes) {
    visit(start, std::integral_constant<Index, NumVectors>{}, std::min(kLanes, width - start));
  }
  if constexpr (NumVectors > 1) for_strips<NumVectors / 2>(width, visit, start);
}

// Picks lanes of `a` (numbered from 0) and `b` (numbered from kLanes).
template <size_t... Pick>
ALWAYS_INLINE Floats shuffle(Floats a, Floats b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick...);
#else
  return __builtin_shuffle(a, b, Words{Pick...});
#endif
}

// Combines all lanes in a fixed tree.
template <size_t Distance = kLanes / 2, class Combine, size_t... Lane>
ALWAYS_INLINE float reduce(Floats x, Combine combine, std::index_sequence<Lane...> lanes) {
  if constexpr (Distance == 0) {
    return x[0];
  } else {
    return reduce<Distance / 2>(combine(x, shuffle<(Lane ^ Distance)...>(x, x)), combine, lanes);
  }
}

ALWAYS_INLINE float sum_of_lanes(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; }, Lanes{});
}

ALWAYS_INLINE float max_of_lanes(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max(a, b); }, Lanes{});
}

// Alternates the lanes of `a` and `b`, from lane `First` of each.
template <size_t First, size_t... Lane>
ALWAYS_INLINE Floats interleave(Floats a, Floats b, std::index_sequence<Lane...>) {
  return shuffle<(First + Lane / 2 + Lane % 2 * kLanes)...>(a, b);
}

// Moves bits without arithmetic, so the lanes need not hold floats.
ALWAYS_INLINE void transpose(Floats (&square)[kLanes]) {
  UNROLLED for (Index round = 1; round < kLanes; round *= 2) {
    Floats mixed[kLanes];
    UNROLLED for (Index i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleave<0>(square[i], square[i + kLanes / 2], Lanes{});
      mixed[2 * i + 1] = interleave<kLanes / 2>(square[i], square[i + kLanes / 2], Lanes{});
    }
    UNROLLED for (Index i = 0; i < kLanes; ++i) square[i] = mixed[i];
  }
}

// Asks for a line in the second-level cache. Any address will do.
ALWAYS_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

}  // namespace omnizoo
