// Elementary functions of packs, good to a few units in the last place, infinities and NaN
// included.
#pragma once

#include <limits>

#include "pack.h"

namespace fdefast::math {

namespace detail {

template <class T>
struct Format {
  static constexpr bool kSingle = sizeof(T) == 4;
  using Integer = std::conditional_t<kSingle, int32_t, int64_t>;
  using Bits = typename VectorOf<std::make_unsigned_t<Integer>, kLanes<T>>::Aligned;
  static constexpr int kMantissa = kSingle ? 23 : 52, kBias = kSingle ? 127 : 1023;
  static constexpr auto kSign = std::make_unsigned_t<Integer>(1) << (8 * sizeof(T) - 1);
  // Adding this rounds to a whole number, which then stands in the low bits.
  static constexpr T kRounder = T(1.5) * T(Integer(1) << kMantissa);
  // log 2 in two parts, the first short enough for its multiples to be exact.
  static constexpr T kLn2High = kSingle ? 0.693145751953125 : 0.6931471803691238;
  static constexpr T kLn2Low = kSingle ? 1.4286068203094173e-06 : 1.9082149292705877e-10;
};

template <class V>
FDE_DEVICE auto bits(V x) {
  return (typename Format<Scalar<V>>::Bits)x;
}

// The sum of x^k / (first + step k)! over k < terms.
template <int First, int Step, int Terms, class V>
FDE_DEVICE V factorial_series(V x) {
  using T = Scalar<V>;
  constexpr T kTerm = [] {
    double factorial = 1;
    for (int i = 2; i <= First; ++i) factorial *= i;
    return T(1 / factorial);
  }();
  if constexpr (Terms == 1) {
    return splat(kTerm);
  } else {
    return kTerm + x * factorial_series<First + Step, Step, Terms - 1>(x);
  }
}

template <class V, int N>
FDE_DEVICE V horner(V x, const double (&highest_first)[N]) {
  V sum = splat(Scalar<V>(highest_first[0]));
  FDE_UNROLL
  for (int i = 1; i < N; ++i) sum = sum * x + Scalar<V>(highest_first[i]);
  return sum;
}

// 2^n, from n + kRounder.
template <class V>
FDE_DEVICE V power_of_two(V rounded) {
  using F = Format<Scalar<V>>;
  return (V)((bits(rounded) + F::kBias) << F::kMantissa);
}

// exp(x) = 2^n (1 + result), with n + kRounder in `rounded`.
template <class V>
FDE_DEVICE V reduced_expm1(V x, V& rounded) {
  using T = Scalar<V>;
  using F = Format<T>;
  rounded = x * T(1.4426950408889634) + F::kRounder;
  const V n = rounded - F::kRounder;
  const V r = x - n * F::kLn2High - n * F::kLn2Low;
  return r + r * r * factorial_series<2, 1, F::kSingle ? 6 : 12>(r);
}

// exp(x) - 1 where 2^n cannot leave the normal numbers.
template <class V>
FDE_DEVICE V moderate_expm1(V x) {
  V rounded;
  const V tail = reduced_expm1(x, rounded), scale = power_of_two(rounded);
  return scale * tail + (scale - 1);
}

}  // namespace detail

template <class V>
FDE_DEVICE V abs(V x) {
  return (V)(detail::bits(x) & ~detail::Format<Scalar<V>>::kSign);
}

template <class V>
FDE_DEVICE V copysign(V magnitude, V sign) {
  return (V)(detail::bits(abs(magnitude)) |
             (detail::bits(sign) & detail::Format<Scalar<V>>::kSign));
}

template <class V>
FDE_DEVICE V sqrt(V x) {
  return make_pack<Scalar<V>>([&](int i) { return std::sqrt(x[i]); });  // one instruction
}

template <class V>
FDE_DEVICE V floor(V x) {
  using T = Scalar<V>;
  constexpr T kWhole = 1 / std::numeric_limits<T>::epsilon();  // no fractions from here on
  const V nearest = select(abs(x) < kWhole, copysign(abs(x) + kWhole - kWhole, x), x);
  return select(nearest > x, nearest - 1, nearest);
}

// Rounded to float.
template <class V>
FDE_DEVICE V single(V x) {
  using Floats = typename VectorOf<float, kLanes<Scalar<V>>>::Aligned;
  // Without the barrier, GCC may drop a pair of vector conversions.
  const volatile Floats rounded = __builtin_convertvector(x, Floats);
  return __builtin_convertvector(rounded, V);
}

// Exact.
template <class V>
FDE_DEVICE V fmod(V x, V y) {
  using T = Scalar<V>;
  const V a = abs(x), b = abs(y), times = floor(a / b);
  if (any(times > 1 / std::numeric_limits<T>::epsilon())) {  // it may be off by more than one
    return make_pack<T>([&](int i) { return std::fmod(x[i], y[i]); });
  }
  const V rest = make_pack<T>([&](int i) { return std::fma(-times[i], b[i], a[i]); });
  return select(a < b, x, copysign(select(rest < 0, rest + b, rest), x));
}

template <class V>
FDE_DEVICE V exp(V x) {
  using T = Scalar<V>;
  using F = detail::Format<T>;
  const V limit = splat(T(F::kSingle ? 110 : 760));
  V rounded;
  const V tail = detail::reduced_expm1(greater(lesser(x, limit), -limit), rounded);
  // Two factors, so that overflow and underflow come out of the product.
  const V half = (rounded - F::kRounder) * T(0.5) + F::kRounder;
  return (1 + tail) * detail::power_of_two(half) *
         detail::power_of_two(rounded - half + F::kRounder);
}

template <class V>
FDE_DEVICE V expm1(V x) {
  const V limit = splat(Scalar<V>(80));
  const V moderate = detail::moderate_expm1(greater(lesser(x, limit), -limit));
  return any(x > limit) ? select(x > limit, exp(x), moderate) : moderate;
}

template <class V>
FDE_DEVICE V tanh(V x) {
  using T = Scalar<V>;
  if constexpr (sizeof(T) == 4) {
    // A minimax fit up to 9, good to 2e-8. It passes 1 just beyond, so saturation is exact.
    constexpr double kAbove[] = {1.34198259e-08, 2.06612653e-05, 0.00349899624, 0.133839804, 1};
    constexpr double kBelow[] = {7.80473098e-07, 0.000329103864, 0.025890207, 0.467173019, 1};
    const V z = lesser(abs(x), splat(T(10))), square = z * z;
    const V ratio = z * detail::horner(square, kAbove) / detail::horner(square, kBelow);
    return copysign(lesser(ratio, splat(T(1))), x);
  } else {
    const V grown = detail::moderate_expm1(lesser(abs(x + x), splat(T(40))));
    return copysign(grown / (grown + 2), x);
  }
}

template <class V>
FDE_DEVICE V log(V x) {
  using T = Scalar<V>;
  using F = detail::Format<T>;
  using Limits = std::numeric_limits<T>;
  const auto tiny = x < Limits::min();
  const V normal = select(tiny, x / Limits::epsilon(), x);
  // normal = 2^n m, with m within a factor sqrt 2 of 1
  const auto one = detail::bits(splat(T(1)));
  const auto field =
      (detail::bits(normal) + (one - detail::bits(splat(T(0.7071067811865476))))) >> F::kMantissa;
  const V m = (V)(detail::bits(normal) + one - (field << F::kMantissa));
  const V n = (V)(field + detail::bits(splat(F::kRounder))) - (F::kRounder + F::kBias) -
              select(tiny, splat(T(F::kMantissa)), V{});
  // log m = 2 atanh s
  const V s = (m - 1) / (m + 1), square = s * s;
  V series{};
  FDE_UNROLL
  for (int k = F::kSingle ? 4 : 10; k > 0; --k) series = (series + T(2) / T(2 * k + 1)) * square;
  const V result = n * F::kLn2High + (s + s + (s * series + n * F::kLn2Low));
  const V otherwise =
      select(x == 0, splat(-Limits::infinity()), select(x < 0, splat(Limits::quiet_NaN()), x));
  return select((x > 0) & (x < Limits::infinity()), result, otherwise);
}

template <class V>
FDE_DEVICE V log1p(V x) {
  const V sum = 1 + x;
  // The second term gives back what rounding took from the sum.
  return log(sum) + select((sum > 0) & (sum < 4), (x - (sum - 1)) / sum, V{});
}

namespace detail {

// A floor or a comparison tells 3 from its neighbours, so log10(1000) and 2^3 must be exact. Lanes
// that only just miss a whole number above `least` in size are taken from the C library's slower
// `exact(lane)`.
template <class V, class F>
FDE_DEVICE V exact_if_whole(V estimate, Scalar<V> least, F exact) {
  using T = Scalar<V>;
  constexpr T kError = 64 * std::numeric_limits<T>::epsilon();  // of pow, up to 1 / epsilon
  const V miss = abs(estimate - (estimate + Format<T>::kRounder - Format<T>::kRounder));
  const auto doubtful = (miss > 0) & (miss < kError * abs(estimate)) & (abs(estimate) > least);
  if (!any(doubtful)) return estimate;
  return make_pack<T>([&](int i) { return doubtful[i] ? exact(i) : estimate[i]; });
}

}  // namespace detail

template <class V>
FDE_DEVICE V log2(V x) {
  return detail::exact_if_whole(log(x) * Scalar<V>(1.4426950408889634), 0,
                                [&](int i) { return std::log2(x[i]); });
}

template <class V>
FDE_DEVICE V log10(V x) {
  return detail::exact_if_whole(log(x) * Scalar<V>(0.4342944819032518), 0,
                                [&](int i) { return std::log10(x[i]); });
}

template <class V>
FDE_DEVICE V pow(V base, V exponent) {
  using T = Scalar<V>;
  V power = select((exponent == 0) | (abs(base) == 1), splat(T(1)), exp(exponent * log(abs(base))));
  if (any(base < 0)) {
    const V half = exponent * T(0.5);
    const V of_negative =
        select(floor(exponent) == exponent, select(floor(half) == half, power, -power),
               splat(std::numeric_limits<T>::quiet_NaN()));
    power = select(base < 0, of_negative, power);
  }
  // Powers close to 1 are common, and those that equal it are exact already.
  return detail::exact_if_whole(power, T(1.5),
                                [&](int i) { return std::pow(base[i], exponent[i]); });
}

namespace detail {

// sin(x + Quarters pi / 2)
template <int Quarters, class V>
FDE_DEVICE V shifted_sine(V x) {
  using T = Scalar<V>;
  using F = Format<T>;
  if (any(abs(x) > T(F::kSingle ? 6e3 : 1e6))) {  // multiples of pi / 2 are no longer exact
    return make_pack<T>([&](int i) { return Quarters ? std::cos(x[i]) : std::sin(x[i]); });
  }
  const V rounded = x * T(2 / kPi) + F::kRounder, n = rounded - F::kRounder;
  const V r = x - n * T(F::kSingle ? 1.5703125 : 1.5707963267341256) -
              n * T(F::kSingle ? 4.837512969970703e-4 : 6.077100506303966e-11) -
              n * T(F::kSingle ? 7.549789954891882e-8 : 2.0222662487959506e-21);
  const V minus_square = -r * r;
  const V sine = r + r * minus_square * factorial_series<3, 2, F::kSingle ? 4 : 8>(minus_square);
  const V cosine = factorial_series<0, 2, F::kSingle ? 6 : 9>(minus_square);
  const auto quadrant = bits(rounded) + Quarters;
  const V size = select((quadrant & 1) == 0, sine, cosine);
  return select((quadrant & 2) == 0, size, -size);
}

}  // namespace detail

template <class V>
FDE_DEVICE V sin(V x) {
  return detail::shifted_sine<0>(x);
}
template <class V>
FDE_DEVICE V cos(V x) {
  return detail::shifted_sine<1>(x);
}

// Good to rounding in the absolute sense.
template <class V>
FDE_DEVICE V erfc(V x) {
  using T = Scalar<V>;
  // Chebyshev fits of exp(x^2) erfc(x) in u, for x up to 4.2 and 6.
  constexpr double kSingle[] = {-0.0538194274, 0.0902691892,  0.0484296703,
                                -0.224154186,  -0.0845057121, 0.625642808,
                                1.20467724,    1.12583363,    0.378537414};
  constexpr double kDouble[] = {
      0.012025737253238671,  -0.014021239859627527, -0.00509145714203477, 0.022067533996802845,
      -0.01795831853136626,  -0.005999658703989319, 0.029805648575978717, -0.025651664607256264,
      -0.013689771461095453, 0.05160846419787661,   -0.02912466318067591, -0.058046862339124455,
      0.0964113615763492,    0.04803609697394469,   -0.2245706155501501,  -0.08446075409307294,
      0.6256531812106225,    1.2046762023430895,    1.1258335563025268,   0.3785374169292397};
  const V u = 2 / (2 + abs(x)) - T(0.625);
  const V tail =
      exp(-x * x) * (sizeof(T) == 4 ? detail::horner(u, kSingle) : detail::horner(u, kDouble));
  return select(x < 0, 2 - tail, tail);
}

template <class V>
FDE_DEVICE V erf(V x) {
  using T = Scalar<V>;
  constexpr double kTaylor[] = {1.0 / 6894720, -1.0 / 685440, 1.0 / 75600, -1.0 / 9360, 1.0 / 1320,
                                -1.0 / 216,    1.0 / 42,      -1.0 / 10,   1.0 / 3,     -1.0};
  const V near_zero = x * T(-1.1283791670955126) * detail::horner(x * x, kTaylor);
  return select(abs(x) < T(0.3), near_zero, 1 - erfc(x));
}

}  // namespace fdefast::math
