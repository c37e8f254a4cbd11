// The number formats of weights and KV caches, and their conversions to and from float.
#pragma once

#include "vector.h"

namespace omnizoo {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// Numbered as in native.py.
enum class Format : Index { kFloat32, kFloat16, kBFloat16 };

// Calls `visit` with a value of the format's type.
template <class Visit>
void with_format(Format format, Visit visit) {
  switch (format) {
    case Format::kFloat32: return visit(float{});
    case Format::kFloat16: return visit(Float16{});
    case Format::kBFloat16: return visit(BFloat16{});
  }
}

ALWAYS_INLINE Shorts load_shorts(const void* from, Index count) {
#if defined(OMNIZOO_AVX512)
  if (count < kLanes) return Shorts(_mm256_maskz_loadu_epi16((1u << count) - 1, from));
#endif
  Shorts x{};
  std::memcpy(&x, from, count * sizeof(uint16_t));
  return x;
}

ALWAYS_INLINE void store_shorts(void* to, Shorts x, Index count = kLanes) {
  std::memcpy(to, &x, count * sizeof(uint16_t));
}

ALWAYS_INLINE Words to_words(Shorts x) {
#if defined(OMNIZOO_AVX512)
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x)));
#elif defined(OMNIZOO_AVX2)
  return Words(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, Words);
#endif
}

ALWAYS_INLINE Shorts to_shorts(Words x) { return __builtin_convertvector(x, Shorts); }

ALWAYS_INLINE Floats load(const BFloat16* from, Index count = kLanes) {
  return Floats(to_words(load_shorts(from, count)) << 16);
}

// Like every narrowing here, rounds to nearest with ties to even.
ALWAYS_INLINE void store(BFloat16* to, Floats x, Index count = kLanes) {
  const Words bits = Words(x);
  const Words rounded = bits + 0x7fff + (bits >> 16 & 1);
  const Words quiet_nan = bits | 0x400000;
  store_shorts(to, to_shorts((x == x ? rounded : quiet_nan) >> 16), count);
}

// What separates the exponent biases of float and half, in a float's exponent field.
constexpr uint32_t kHalfBiasGap = (127 - 15) << 23;

ALWAYS_INLINE Floats load(const Float16* from, Index count = kLanes) {
  const Shorts halves = load_shorts(from, count);
#if defined(OMNIZOO_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(halves));
#elif defined(OMNIZOO_AVX2)
  return _mm256_cvtph_ps(__m128i(halves));
#elif defined(OMNIZOO_NEON)
  return vcvt_f32_f16(vreinterpret_f16_u16(halves));
#else
  const Words bits = to_words(halves), magnitude = bits & 0x7fff;
  const Words normal = (magnitude << 13) + kHalfBiasGap;
  const Words subnormal = Words(Floats(normal + (1 << 23)) - 0x1p-14f);
  const Words not_finite = normal + kHalfBiasGap;
  return Floats((magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : not_finite) | (bits & 0x8000) << 16);
#endif
}

ALWAYS_INLINE void store(Float16* to, Floats x, Index count = kLanes) {
#if defined(OMNIZOO_AVX512)
  const Shorts halves = Shorts(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(OMNIZOO_AVX2)
  const Shorts halves = Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(OMNIZOO_NEON)
  const Shorts halves = vreinterpret_u16_f16(vcvt_f16_f32(x));
#else
  const Floats size = abs(x);
  const Words normal = (Words(size) - kHalfBiasGap + 0xfff + (Words(size) >> 13 & 1)) >> 13;
  const Words subnormal = Words(size + 0.5f) & 0x7ff;  // floats near 0.5 are spaced as subnormal halves are
  const Words not_finite = (Words(x != x) & 0x200) | 0x7c00;
  const Words magnitude = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : not_finite;
  const Shorts halves = to_shorts(magnitude | (Words(x) >> 16 & 0x8000));
#endif
  store_shorts(to, halves, count);
}

}  // namespace omnizoo
