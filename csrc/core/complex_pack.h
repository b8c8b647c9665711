// Packs of complex numbers in double precision, with their real and imaginary parts apart.
#pragma once

#include "team.h"

namespace fdefast::complex_pack {

using Real = Pack<double>;
using Mask = decltype(Real{} < Real{});

struct Complex {
  Real re, im;
};

FDE_DEVICE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
FDE_DEVICE Complex operator+(Complex a, Real b) { return {a.re + b, a.im}; }
FDE_DEVICE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
FDE_DEVICE Complex operator-(Complex a) { return {-a.re, -a.im}; }
FDE_DEVICE Complex operator*(Complex a, Real b) { return {a.re * b, a.im * b}; }
FDE_DEVICE Complex operator*(Complex a, Complex b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
FDE_DEVICE void operator+=(Complex& a, Complex b) { a = a + b; }

FDE_DEVICE Complex conj(Complex a) { return {a.re, -a.im}; }
FDE_DEVICE Real squared_modulus(Complex a) { return a.re * a.re + a.im * a.im; }
// The caller keeps |a|^2 within range.
FDE_DEVICE Complex inverse(Complex a) { return conj(a) * (1 / squared_modulus(a)); }
FDE_DEVICE Complex where(Mask mask, Complex yes, Complex no) {
  return {select(mask, yes.re, no.re), select(mask, yes.im, no.im)};
}

// These are long and have many callers; one copy of each keeps the build short.
FDE_OUTLINE inline Real real_exp(Real x) { return math::exp(x); }
FDE_OUTLINE inline Real real_log(Real x) { return math::log(x); }
FDE_OUTLINE inline Complex unit(Real angle) { return {math::cos(angle), math::sin(angle)}; }

FDE_DEVICE Complex exp(Complex a) { return unit(a.im) * real_exp(a.re); }

FDE_OUTLINE inline Complex expm1(Complex a) {
  const Complex half = unit(a.im * 0.5);
  const Real growth = math::expm1(a.re), factor = 2 * half.im * (1 + growth);
  return {growth - factor * half.im, factor * half.re};
}

// log |a| and arg(a) / pi, which is exact on the axes.
struct Polar {
  Real log_modulus, half_turns;
};

FDE_OUTLINE inline Polar polar(Complex a) {
  const Real x = math::abs(a.re), y = math::abs(a.im), larger = greater(x, y);
  const Real slope = select(larger > 0, lesser(x, y) / larger, Real{});
  // atan(slope) = pi / 4 + atan((slope - 1) / (slope + 1)) keeps Gregory's series short.
  const Mask steep = slope > 0.41421356237309503;
  const Real t = select(steep, (slope - 1) / (slope + 1), slope), minus_square = -t * t;
  Real series{};
  FDE_UNROLL
  for (int k = 20; k > 0; --k) series = (series + 1.0 / (2 * k + 1)) * minus_square;
  Real turns = (t + t * series) * (1 / kPi) + select(steep, splat(0.25), Real{});
  turns = select(y > x, 0.5 - turns, turns);
  turns = select(a.re < 0, 1 - turns, turns);
  return {real_log(larger) + 0.5 * real_log(1 + slope * slope), math::copysign(turns, a.im)};
}

}  // namespace fdefast::complex_pack
