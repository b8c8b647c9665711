// A number with its derivative in one parameter, so that one formula gives both.
#pragma once

#include <cmath>

#include "core/config.h"

namespace fdefast {

struct Dual {
  double value, slope;

  FDE_INLINE Dual(double value = 0, double slope = 0) : value(value), slope(slope) {}
};

FDE_INLINE Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.slope + b.slope}; }
FDE_INLINE Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.slope - b.slope}; }
FDE_INLINE Dual operator-(Dual a) { return {-a.value, -a.slope}; }
FDE_INLINE Dual operator*(Dual a, Dual b) {
  return {a.value * b.value, a.slope * b.value + a.value * b.slope};
}
FDE_INLINE Dual operator*(Dual a, double b) { return {a.value * b, a.slope * b}; }
FDE_INLINE Dual operator/(Dual a, Dual b) {
  const double quotient = a.value / b.value;
  return {quotient, (a.slope - quotient * b.slope) / b.value};
}

FDE_INLINE Dual exp(Dual x) {
  const double value = std::exp(x.value);
  return {value, value * x.slope};
}
FDE_INLINE Dual expm1(Dual x) {
  const double value = std::expm1(x.value);
  return {value, (value + 1) * x.slope};
}
FDE_INLINE Dual sin(Dual x) { return {std::sin(x.value), std::cos(x.value) * x.slope}; }

// For x > 0: the recurrence up to 12, then the asymptotic series (DLMF 5.11.2).
FDE_INLINE double digamma(double x) {
  double sum = 0;
  for (; x < 12; x += 1) sum -= 1 / x;
  const double r = 1 / (x * x);
  const double tail = 1.0 / 240 - r * (1.0 / 132 - r * 691 / 32760);
  return sum + std::log(x) - 0.5 / x -
         r * (1.0 / 12 - r * (1.0 / 120 - r * (1.0 / 252 - r * tail)));
}

FDE_INLINE Dual gamma(Dual x) {
  const double value = std::tgamma(x.value);
  return {value, value * digamma(x.value) * x.slope};
}

}  // namespace fdefast
