// The exponential and the activations, accurate to a few units in the last place.
#pragma once

#include "vector.h"

namespace omnizoo {

// Numbered as in native.py.
enum class Activation : Index { kNone, kGelu, kGeluTanh, kQuickGelu, kRelu, kSilu };

// Coefficients come highest power first.
template <size_t Size>
ALWAYS_INLINE Floats polynomial(Floats x, const float (&coefficients)[Size]) {
  Floats y = splat(coefficients[0]);
  UNROLLED for (size_t i = 1; i < Size; ++i) y = mul_add(y, x, splat(coefficients[i]));
  return y;
}

// Adding this rounds to an integer n, and leaves n's biased exponent in the lowest bits.
constexpr float kRounder = 0x1.8p23f + 127;

// e^x for x <= 0. Results under 2e-28 become zero, since their products would be subnormal, and those are slow.
ALWAYS_INLINE Floats exp_nonpositive(Floats x) {
  constexpr float kCutoff = -64, kLog2E = 1.44269504f, kLn2High = 0x1.62e4p-1f, kLn2Low = 1.42860682e-6f;
  // A minimax fit of e^r for |r| <= ln(2) / 2.
  constexpr float kFit[] = {0.00138888835f, 0.0083690994f, 0.0416671369f, 0.166665059f, 0.499999981f, 1, 1};

  const Floats rounded = mul_add(x, splat(kLog2E), splat(kRounder));
  const Floats n = rounded - kRounder;
  const Floats r = mul_add(n, splat(-kLn2Low), mul_add(n, splat(-kLn2High), x));
  const Floats y = polynomial(r, kFit) * Floats(Words(rounded) << 23);
  return x < kCutoff ? Floats{} : y;
}

// 2^x for x < 127, from a fit of 2^r for |r| <= 1/2. Results under 2e-28 become zero.
template <size_t Size>
ALWAYS_INLINE Floats exp2(Floats x, const float (&fit)[Size]) {
  constexpr float kCutoff = -92;
  const Floats rounded = x + kRounder;
  const Floats y = polynomial(x - (rounded - kRounder), fit) * Floats(Words(rounded) << 23);
  return x < kCutoff ? Floats{} : y;
}

ALWAYS_INLINE Floats sigmoid(Floats x) {
  const Floats decay = exp_nonpositive(-abs(x));
  return (x < 0 ? decay : splat(1)) / (1 + decay);
}

// Near zero the exponentials would cancel, so the Taylor series takes over.
ALWAYS_INLINE Floats tanh(Floats x) {
  constexpr float kSeries[] = {62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1};
  const Floats decay = exp_nonpositive(-2 * abs(x)), far = (1 - decay) / (1 + decay);
  return abs(x) < 0.25f ? x * polynomial(x * x, kSeries) : x < 0 ? -far : far;
}

// Computed from the tail's area, which keeps its relative accuracy where 1 + erf would cancel.
ALWAYS_INLINE Floats normal_cdf(Floats x) {
  // A minimax fit of cdf(-|x|) * e^(x^2 / 2) / t.
  constexpr float kFit[] = {0.0265310738f, -0.156804892f, 0.304546473f,  -0.215650424f, 0.208764968f,
                            0.0298453002f, 0.104565704f,  0.0983968829f, 0.0998048893f};
  const Floats t = 1 / mul_add(abs(x), splat(0.25f), splat(1));
  const Floats tail = t * polynomial(t, kFit) * exp_nonpositive(-0.5f * x * x);
  return x < 0 ? tail : 1 - tail;
}

ALWAYS_INLINE Floats activate(Activation activation, Floats x) {
  // (1 + tanh(z)) / 2 is sigmoid(2z), hence twice the usual sqrt(2 / pi).
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
  switch (activation) {
    case Activation::kGelu: return x * normal_cdf(x);
    case Activation::kGeluTanh: return x * sigmoid(x * mul_add(x * x, splat(kCubic), splat(kLinear)));
    case Activation::kQuickGelu: return x * sigmoid(1.702f * x);
    case Activation::kRelu: return x < 0 ? Floats{} : x;
    case Activation::kSilu: return x * sigmoid(x);
    case Activation::kNone: break;
  }
  return x;
}

}  // namespace omnizoo
