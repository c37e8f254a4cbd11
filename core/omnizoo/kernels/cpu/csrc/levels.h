// The levels of a checkpoint's quantised weights, as packed_weight.py lays them out, and their products with inputs.
//
// `read` gives a word's worth of a step's columns for kLanes outputs, and `add` multiplies it by a staged word.
#pragma once

#include "encodings.h"

namespace omnizoo {

// Columns whose levels are packed together, and whose inputs are rounded with one scale.
constexpr Index kStepColumns = 32;

template <Index Bits>
struct IntegerLevels {
  static constexpr bool kIsInteger = true;
  static constexpr Index kStepBytes = Bits * kWordRowBytes, kOutputBytes = kWordBytes, kPerWord = 4;
  static constexpr int32_t kShift = kLevelShift<Bits>;

  ALWAYS_INLINE static Words read(const char* step, Index quad) {
    if (Bits == 8) return load_words(step + quad * kWordRowBytes);
    const Words low = load_words(step + quad / 2 * kWordRowBytes) >> uint32_t(quad % 2 * 4) & 0x0f0f0f0f;
    if (Bits == 4) return low;
    const uint32_t bit = quad * (Bits - 4), shift = bit % 8;
    const Words high = load_words(step + (4 + bit / 8) * kWordRowBytes);
    return low | ((shift < 4 ? high << (4 - shift) : high >> (shift - 4)) & (Bits == 5 ? 0x10101010 : 0x30303030));
  }

  ALWAYS_INLINE static Words add(Words sums, Words a, Words b) { return add_level_products<Bits>(sums, a, b); }

  ALWAYS_INLINE static Floats level(const char* step, Index column) {
    return to_floats(Ints(read(step, column / 4) >> uint32_t(column % 4 * 8) & 0xff));
  }
};

// FP8 e4m3. Moved into the fields of a float16, a level comes out divided by kUnit, even if it is subnormal.
struct FloatLevels {
  static constexpr bool kIsInteger = false;
  static constexpr Index kStepBytes = kStepColumns * kPanelWidth, kOutputBytes = 2, kPerWord = 1;
  static constexpr float kUnit = 256;

  ALWAYS_INLINE static Words read(const char* step, Index column) {
    using Signed = int16_t __attribute__((vector_size(2 * kLanes)));
    const Shorts pairs = load_shorts(step + column / 2 * kPanelWidth * kOutputBytes, kLanes);
    const Shorts halves = Shorts(Signed(column % 2 ? pairs : pairs << 8) >> 1) & 0xbf80;
    return Words(load(reinterpret_cast<const Float16*>(&halves)));
  }

  ALWAYS_INLINE static Words add(Words sums, Words a, Words b) {
    return Words(mul_add(Floats(a), Floats(b), Floats(sums)));
  }

  ALWAYS_INLINE static Floats level(const char* step, Index column) { return Floats(read(step, column)) * kUnit; }
};

#if defined(OMNIZOO_BF16)
// The same levels as bfloat16, which holds them exactly, for inputs that are rounded to it.
struct FloatLevelPairs : FloatLevels {
  static constexpr Index kPerWord = 2;
  static constexpr float kUnit = 1;

  ALWAYS_INLINE static Words read(const char* step, Index pair) {
    // A normal level only needs the other exponent bias. Each subnormal one has a correction of its own.
    const Halves bias = Halves{} + (120 << 7), corrections{0, 0x3af0, 0x3b60, 0x3b90, 0x3bc0, 0x3bd0, 0x3be0, 0x3bf0};
    const auto* from = reinterpret_cast<const __m256i*>(step + pair * kPanelWidth * kOutputBytes);
    const __m512i levels = _mm512_cvtepi8_epi16(_mm256_loadu_si256(from));
    const __mmask32 is_subnormal = _mm512_testn_epi16_mask(levels, _mm512_set1_epi16(0x78));
    const __m512i added = _mm512_mask_permutexvar_epi16(__m512i(bias), is_subnormal, levels, __m512i(corrections));
    return Words((Halves(levels) << 4 & 0x87f0) + Halves(added));
  }

  ALWAYS_INLINE static Words add(Words sums, Words a, Words b) { return add_bfloat16_products(sums, a, b); }
};
#endif

}  // namespace omnizoo
