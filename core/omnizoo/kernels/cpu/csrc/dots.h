// Instructions that sum several narrow products into each 32-bit lane.
#pragma once

#include "vector.h"

namespace omnizoo {

using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));

ALWAYS_INLINE Words load_words(const void* from) {
  Words words;
  std::memcpy(&words, from, sizeof(words));
  return words;
}

ALWAYS_INLINE void store_words(void* to, Words words) { std::memcpy(to, &words, sizeof(words)); }

ALWAYS_INLINE Words splat_word(const void* from) {
  uint32_t word;
  std::memcpy(&word, from, sizeof(word));
  return word + Words{};
}

// A quad is a word of four int8 weights, each stored plus 128.
constexpr uint32_t kQuadOffsets = 0x80808080;

#if defined(OMNIZOO_VNNI) || defined(OMNIZOO_NEON)
using StagedInteger = int8_t;
#else
// The byte products of AVX2 saturate, so a quad is multiplied as two pairs of 16-bit numbers.
using StagedInteger = int16_t;
#endif

// The words of staged inputs that one quad multiplies.
constexpr Index kQuadParts = sizeof(StagedInteger);

// Where a quad keeps the weight of its input `i`. The first of two parts is the even bytes.
constexpr Index quad_shift(Index i) { return 8 * (kQuadParts == 1 ? i : i / 2 + i % 2 * 2); }

#if defined(OMNIZOO_NEON)
// What is still added to each weight when it is multiplied.
constexpr uint32_t kWeightOffset = 0;
ALWAYS_INLINE Words part_of_quads(Words quads, Index) { return quads ^ kQuadOffsets; }
#else
constexpr uint32_t kWeightOffset = 128;
ALWAYS_INLINE Words part_of_quads(Words quads, Index part) {
  return kQuadParts == 1 ? quads : part == 0 ? quads & 0x00ff00ff : Words(Halves(quads) >> 8);
}
#endif

// Exact, modulo 2^32. Assembly stands in for some intrinsics, around which GCC copies and spills the sums.
ALWAYS_INLINE Words add_integer_products(Words sums, Words weights, Words inputs) {
#if defined(OMNIZOO_VNNI) && defined(OMNIZOO_AVX2)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));  // or it is AVX-512's encoding
  return sums;
#elif defined(OMNIZOO_VNNI)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
  return sums;
#elif defined(OMNIZOO_AVX512) || defined(OMNIZOO_AVX2)
  Words products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(weights), "v"(inputs));
  return sums;
#elif defined(OMNIZOO_DOTPROD)
  return Words(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(inputs)));
#elif defined(OMNIZOO_NEON)
  const int8x16_t a = int8x16_t(weights), b = int8x16_t(inputs);
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
  return Words(vpadalq_s16(int32x4_t(sums), pairs));
#else
  const Words products = Words(Halves(weights) * Halves(inputs));
  return sums + Words(Ints(products << 16) >> 16) + Words(Ints(products) >> 16);
#endif
}

// What is taken from a level of `Bits` bits, so that it fits a product of bytes.
template <Index Bits>
#if defined(OMNIZOO_VNNI)
constexpr int32_t kLevelShift = 0;
#else
constexpr int32_t kLevelShift = Bits == 8 ? 128 : 0;
#endif

// Adds four products of a level less kLevelShift and an int8 input above -128 to each lane, exactly.
template <Index Bits>
ALWAYS_INLINE Words add_level_products(Words sums, Words levels, Words inputs) {
  if constexpr (kLevelShift<Bits> != 0) levels ^= kQuadOffsets;
#if defined(OMNIZOO_VNNI) || defined(OMNIZOO_NEON)
  return add_integer_products(sums, levels, inputs);
#elif defined(OMNIZOO_AVX512) || defined(OMNIZOO_AVX2)
  if constexpr (kLevelShift<Bits> != 0) {  // with its sign moved to the input, no pair of products saturates
#if defined(OMNIZOO_AVX512)
    const __m512i bytes = __m512i(inputs);
    inputs = Words(_mm512_mask_sub_epi8(bytes, _mm512_movepi8_mask(__m512i(levels)), __m512i{}, bytes));
    levels = Words(_mm512_abs_epi8(__m512i(levels)));
#else
    inputs = Words(_mm256_sign_epi8(__m256i(inputs), __m256i(levels)));
    levels = Words(_mm256_abs_epi8(__m256i(levels)));
#endif
  }
  Words pairs;
  asm("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(levels), "v"(inputs));
  return add_integer_products(sums, pairs, Words{} + 0x00010001);
#else
  using Signed = int16_t __attribute__((vector_size(4 * kLanes)));
  const auto even = [](Words bytes) { return Signed(Halves(bytes) << 8) >> 8; };
  const Words pairs = Words(even(levels) * even(inputs) + (Signed(levels) >> 8) * (Signed(inputs) >> 8));
  return sums + Words(Ints(pairs << 16) >> 16) + Words(Ints(pairs) >> 16);
#endif
}

ALWAYS_INLINE Ints load_bytes(const int8_t* from) {
#if defined(OMNIZOO_AVX512)
  return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
#elif defined(OMNIZOO_AVX2)
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#else
  return Ints{from[0], from[1], from[2], from[3]};
#endif
}

ALWAYS_INLINE void store_bytes(void* to, Words x) {
#if defined(OMNIZOO_AVX512)
  _mm512_mask_cvtepi32_storeu_epi8(to, 0xffff, __m512i(x));
#else
  using Narrow = int8_t __attribute__((vector_size(kLanes)));
  const Narrow narrow = __builtin_convertvector(__builtin_convertvector(x, Shorts), Narrow);
  std::memcpy(to, &narrow, sizeof(narrow));
#endif
}

ALWAYS_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

#if defined(OMNIZOO_BF16)
// Each word holds two bfloat16 values, or one float of the sums.
ALWAYS_INLINE Words add_bfloat16_products(Words sums, Words weights, Words inputs) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
  return sums;
}
#endif

}  // namespace omnizoo
