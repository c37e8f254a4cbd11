// The number formats in which encoder attention multiplies. An operand is one 32-bit word, kept in a float's place,
// that holds `kTerms` consecutive terms of a sum.
#pragma once

#include "functions.h"
#include "quantize.h"
#include "rows.h"

namespace omnizoo {

struct FloatOperands {
  static constexpr Index kTerms = 1;
  // Keys in a block: whole tiles, and few enough that a band's scores stay in the first-level cache.
  static constexpr Index kKeys = 72;
  // 2^r for |r| <= 1/2, as accurate as a float.
  static constexpr float kExp2Fit[] = {1.53533620e-4f, 1.33988744e-3f, 9.61843736e-3f, 5.55033247e-2f,
                                       0.240226479f,   0.693147203f,   1};

  // From consecutive terms, and from terms that lie in the same lane of each vector.
  static ALWAYS_INLINE Floats join_along(const Floats (&terms)[1]) { return terms[0]; }
  static ALWAYS_INLINE Floats join_across(const Floats (&terms)[1]) { return terms[0]; }

  static ALWAYS_INLINE Floats repeat(const float* operand) { return splat(*operand); }
  static ALWAYS_INLINE Floats add_terms(Floats operands, Floats sums) { return operands + sums; }
  static ALWAYS_INLINE Floats add_products(Floats a, Floats b, Floats sums) { return mul_add(a, b, sums); }
};

#if defined(OMNIZOO_BF16) && defined(OMNIZOO_AVX512)
struct BFloat16Operands {
  static constexpr Index kTerms = 2, kKeys = FloatOperands::kKeys;
  // Off by at most 0.2%, which is half of what rounding to bfloat16 may add.
  static constexpr float kExp2Fit[] = {0.238428936f, 0.703448006f, 1.00044314f};

  static ALWAYS_INLINE Floats join_along(const Floats (&terms)[2]) {
    return Floats(_mm512_cvtne2ps_pbh(terms[1], terms[0]));
  }

  static ALWAYS_INLINE Floats join_across(const Floats (&terms)[2]) {
    const Words order = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (kLanes << 16);
    return Floats(_mm512_permutexvar_epi16(__m512i(order), __m512i(join_along(terms))));
  }

  static ALWAYS_INLINE Floats repeat(const float* operand) { return Floats(splat_word(operand)); }

  static ALWAYS_INLINE Floats add_terms(Floats operands, Floats sums) {
    constexpr uint32_t kOnes = 0x3f803f80;
    return add_products(operands, Floats(Words{} + kOnes), sums);
  }

  static ALWAYS_INLINE Floats add_products(Floats a, Floats b, Floats sums) {
    return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
  }
};

using ApproximateOperands = BFloat16Operands;
#else
using ApproximateOperands = FloatOperands;
#endif

// Queries, keys and values in int8, and weights from 0 to 255.
struct IntegerOperands {
  static constexpr Index kTerms = 4, kKeys = 64;
  // BF16's fit, times 255.
  static constexpr float kExp2Fit[] = {60.7993787f, 179.379242f, 255.113001f};

  // What turns each lane's sums of products back into floats.
  struct Rounded {
    Floats scales;
    Words totals;  // of the integers
  };

  // Rounds each lane of `4 * depth` vectors of terms, whose largest magnitudes are given, to `depth` operands.
  static ALWAYS_INLINE Rounded round(const float* terms, Index depth, Floats largest, Rows operands, uint32_t offsets) {
    largest = larger(largest, splat(1e-30f));
    const Floats factors = kMaxInt8 / largest;
    Words totals{};
    for (Index i = 0; i < depth; ++i, terms += kTerms * kLanes) {
      Words quads{};
      UNROLLED for (uint32_t term = 0; term < kTerms; ++term) {
        const Words integers = Words(mul_add(load(terms + term * kLanes), factors, splat(kWholeNumberShift)));
        quads |= (integers & 0xff) << 8 * term;
      }
      totals = add_integer_products(totals, Words{} + kOnes, quads);
      store_words(operands[i], quads ^ offsets);
    }
    return {largest / kMaxInt8, totals};
  }

  static ALWAYS_INLINE Floats join_across(const Floats (&weights)[4]) {
    const auto byte = [&](uint32_t term) { return Words(weights[term] + kWholeNumberShift) << 8 * term; };
    constexpr uint32_t kExcess = 0x4b400000u + (0x4b400000u << 8);  // what is left of the shifts
    return Floats(part_of_quads(byte(0) + byte(1) + byte(2) + byte(3) - kExcess, 0));
  }

  static ALWAYS_INLINE Floats repeat(const float* operand) { return Floats(splat_word(operand)); }

  static ALWAYS_INLINE Words add_products(Floats a, Floats b, Words sums) {
    return add_integer_products(sums, Words(b), Words(a));
  }

 private:
  static constexpr uint32_t kOnes = 0x01010101;
};

#if defined(OMNIZOO_VNNI) || defined(OMNIZOO_DOTPROD)
using RoundedOperands = IntegerOperands;
#else
using RoundedOperands = FloatOperands;  // without dot products, integers would be no quicker
#endif

}  // namespace omnizoo
