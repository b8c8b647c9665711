// The kernel of the fractional integral as a sum of decaying modes.
//
// The integral of order a, in [0, 2], has the kernel
//
//   K(t) = t^(a-1) / Gamma(a) = sin(pi a) / pi  int_0^inf s^-a exp(-s t) ds.
//
// The trapezoid rule in log s turns that into sum_q c_q exp(-s_q t), for t up to a horizon. Its
// infinitely many slow modes, s < 1 / horizon, are replaced by interpolation at a few Chebyshev
// rates; the moments that this needs are analytic in a, which carries the formula from (0, 1) to
// [0, 2]. The rates s_q do not depend on a, so all orders and d/da share one set of modes. Up to
// a = 1 the error is relative to K(t). Beyond, K grows, and it is relative to K(horizon).
#pragma once

#include "core/dual.h"

namespace fdefast {

// Modes 0 .. Slow - 1 stand for rung Slow - 1, at the rate exp(log_top), and all below it.
template <int Slow>
struct ModeLadder {
  double spacing, log_top;

  FDE_INLINE double rate(int q) const {
    return q < Slow ? slow_node(q) * std::exp(log_top) : std::exp(log_rung(q));
  }

  // For q >= Slow. `sine` is sin(pi a), which all rungs share.
  FDE_INLINE Dual fast_coefficient(Dual a, Dual sine, int q) const {
    return sine * (spacing / kPi) * exp((1 - a) * log_rung(q));
  }

  // Coefficients at the Chebyshev rates with the same moments as the slow rungs.
  FDE_INLINE void slow_coefficients(Dual a, Dual* c) const {
    const Dual top = exp((1 - a) * log_top) * spacing;
    double node[Slow];
    FDE_UNROLL_BY(1)
    for (int k = 0; k < Slow; ++k) {
      node[k] = slow_node(k);
      // The k-th moment is a geometric series, times sin(pi a) / pi.
      const Dual ratio = sine_over_expm1((k + 1) - a);
      c[k] = top * (k % 2 ? -ratio : ratio);
    }
    // The Vandermonde system, by Bjorck and Pereyra's recurrences.
    for (int k = 0; k < Slow - 1; ++k) {
      for (int i = Slow - 1; i > k; --i) c[i] = c[i] - c[i - 1] * node[k];
    }
    for (int k = Slow - 2; k >= 0; --k) {
      for (int i = k + 1; i < Slow; ++i) c[i] = c[i] * (1 / (node[i] - node[i - k - 1]));
      for (int i = k; i < Slow - 1; ++i) c[i] = c[i] - c[i + 1];
    }
  }

 private:
  FDE_INLINE double log_rung(int q) const { return log_top + spacing * (q + 1 - Slow); }
  FDE_INLINE static double slow_node(int q) { return 0.5 - 0.5 * std::cos(kPi * (q + 0.5) / Slow); }

  // sin(pi x) / pi / (1 - exp(-spacing x)), whose zero and pole cancel at x = 0.
  FDE_INLINE Dual sine_over_expm1(Dual x) const {
    const Dual angle = x * kPi, step = x * spacing;
    if (std::abs(x.value) > 1e-2) return sin(angle) / (expm1(-step) * -kPi);
    const Dual z = angle * angle, w = step * step;
    return (1 - z / 6 * (1 - z / 20 * (1 - z / 42))) * (1 + step / 2 + w / 12 * (1 - w / 60)) /
           spacing;
  }
};

}  // namespace fdefast
