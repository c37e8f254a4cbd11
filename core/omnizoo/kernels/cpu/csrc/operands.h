// The number formats in which encoder attention multiplies. An operand is one 32-bit word, kept in a float's place,
// that holds `kTerms` consecutive terms of a sum.
#pragma once

#include "functions.h"

namespace omnizoo {

struct FloatOperands {
  static constexpr Index kTerms = 1;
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
  static constexpr Index kTerms = 2;
  // Off by at most 0.2%, which is half of what rounding to bfloat16 may add.
  static constexpr float kExp2Fit[] = {0.238428936f, 0.703448006f, 1.00044314f};

  static ALWAYS_INLINE Floats join_along(const Floats (&terms)[2]) {
    return Floats(_mm512_cvtne2ps_pbh(terms[1], terms[0]));
  }

  static ALWAYS_INLINE Floats join_across(const Floats (&terms)[2]) {
    const Words order = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (kLanes << 16);
    return Floats(_mm512_permutexvar_epi16(__m512i(order), __m512i(join_along(terms))));
  }

  static ALWAYS_INLINE Floats repeat(const float* operand) {
    uint32_t word;
    std::memcpy(&word, operand, sizeof(word));
    return Floats(Words{} + word);
  }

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

}  // namespace omnizoo
