// A pack is what one team member works on at a time: on the GPU, one number.
#pragma once

#include <cmath>
#include <limits>

#include "core/config.h"

namespace fdefast {

template <class T>
constexpr int kLanes = 1;
template <class T>
using Pack = T;
template <class V>
using Scalar = V;

template <class T>
FDE_DEVICE T splat(T value) {
  return value;
}
template <class T>
FDE_DEVICE T load(const T* from, int64_t = 1) {
  return *from;
}
template <class T>
FDE_DEVICE void store(T* to, T value, int64_t = 1) {
  *to = value;
}
template <class T>
FDE_DEVICE T lane(T pack, int) {
  return pack;
}
template <class T, class F>
FDE_DEVICE T make_pack(F value) {
  return value(0);
}
template <class T>
FDE_DEVICE T first_lanes(T pack, int) {
  return pack;
}
template <class T>
FDE_DEVICE T sum_lanes(T pack) {
  return pack;
}
FDE_DEVICE bool any(bool mask) { return mask; }

template <class T>
FDE_DEVICE T accumulate(double* total, double factor, T term) {
  return T(*total = *total * factor + term);
}

namespace math {
using std::abs;
using std::copysign;
using std::cos;
using std::erf;
using std::erfc;
using std::exp;
using std::expm1;
using std::floor;
using std::log;
using std::log10;
using std::log1p;
using std::log2;
using std::pow;
using std::sin;
using std::sqrt;
using std::tanh;

template <class T>
FDE_DEVICE T single(T x) {
  return float(x);
}

// Exact, by long division. CUDA's own makes a kernel that can reach it spill registers.
template <class T>
FDE_DEVICE T fmod(T x, T y) {
  using Limits = std::numeric_limits<T>;
  constexpr T kBase = 1 / Limits::epsilon();
  T rest = abs(x);
  if (!(rest < Limits::infinity() && abs(y) > 0)) return Limits::quiet_NaN();
  while (rest >= abs(y)) {
    T step = abs(y);
    while (rest > step * kBase) step *= kBase;
    rest = std::fma(-floor(rest / step), step, rest);
    if (rest < 0) rest += step;
  }
  return copysign(rest, x);
}
}  // namespace math

}  // namespace fdefast
