// The weights of the Caputo history sums, as sums of decaying modes.
//
// The fractional integral of order a, in [0, 2], has the kernel
//
//   K(t) = t^(a-1) / Gamma(a) = sin(pi a) / pi  int_0^inf s^-a exp(-s t) ds.
//
// The trapezoid rule in log s turns that into sum_q c_q exp(-s_q t), exact to rounding for
// 1 <= t <= steps + 1. Its infinitely many slow modes, s < 1 / steps, are replaced by interpolation
// at a few Chebyshev rates; the moments that this needs are analytic in a, which carries the
// formula from (0, 1) to [0, 2]. The rates s_q do not depend on a, so all orders, all rules and
// d/da share one set of modes. No weight is a difference of nearly equal powers. Up to a = 1 each
// weight is good to rounding. Beyond, K grows, and errors are relative to the largest weight.
#pragma once

#include "core/dual.h"
#include "team.h"

namespace fdefast {

// The latest samples are summed directly, and folded into the modes this many at a time.
constexpr int kBlock = 16;

// A rule gives the integral at step n + 1 from samples x_0 .. x_{n+1}:
//   newest x_{n+1} + sum_{j <= n} w[n - j] x_j + start[n] x_0.
enum Rule : int {
  kRectangle,  // x is constant from each sample to the next; newest and start are 0
  kTrapezoid,  // x is linear between samples
  kRules
};

// Where the tables of sums over `steps` samples are, and how they are laid out.
template <class T>
struct HistoryTables {
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr double kFastest = kSingle ? 17 : 34, kSpacing = kSingle ? 0.48 : 0.26;
  static constexpr int kSlowModes = kSingle ? 7 : 12;
  static constexpr int kMostModes = kSingle ? 64 : 112;

  static int modes_for(double steps) {
    return kSlowModes + int(std::ceil(std::log(kFastest * (steps + 1)) / kSpacing));
  }

  int64_t steps, orders;
  int modes;
  double* rates;  // [2][modes]: s_q, then exp(-s_q kBlock)
  T* powers;      // [modes][kBlock + 1]: exp(-s_q i); then [blocks][modes]: exp(-s_q kBlock b)
  T* weights;     // [orders][value, d/da][kRules][row()]

  // A row holds w[0 .. kBlock), newest, and the gains of w and start:
  //   w[k] = sum_q gain_q exp(-s_q k) for k > 0,  start[n] = sum_q start_gain_q exp(-s_q (n + 1)).
  static constexpr int kNewest = kBlock, kGains = kBlock + 1;
  FDE_INLINE int start_gains() const { return kGains + modes; }
  FDE_INLINE int row() const { return kGains + 2 * modes; }
  FDE_INLINE int per_order() const { return 2 * kRules * row(); }
  FDE_INLINE int64_t blocks() const { return steps / kBlock + 1; }
  FDE_INLINE T* fading(int64_t block) const { return powers + (kBlock + 1 + block) * modes; }

  // With `fresh`, the tables are outputs of the call; otherwise they are among its arguments.
  explicit HistoryTables(Call& call, bool fresh = false)
      : steps(call.integer("steps")), orders(call.integer("orders")) {
    require(steps > 0 && steps < (int64_t(1) << 31) && orders > 0, "steps or orders out of range");
    modes = modes_for(double(steps));
    const int64_t power_count = (kBlock + 1 + blocks()) * modes, count = orders * per_order();
    rates =
        fresh ? call.output<double>("rates", 2 * modes) : call.array<double>("rates", 2 * modes);
    powers = fresh ? call.output<T>("powers", power_count) : call.array<T>("powers", power_count);
    weights = fresh ? call.output<T>("weights", count) : call.array<T>("weights", count);
  }
};

struct Mode {
  double rate, decay;
  Dual gain[kRules], start_gain;
};

// The weights that reach the kernel's singularity, which no mode does. `scale` is h^a.
struct Closest {
  Dual newest, lag_zero[kRules];

  FDE_DEVICE Closest(Dual a, Dual scale) {
    lag_zero[kRectangle] = scale / gamma(a + 1);
    newest = lag_zero[kRectangle] / (a + 1);
    lag_zero[kTrapezoid] = newest * expm1(a * std::log(2.0)) * 2;
  }
};

// The kernel K as `count` modes.
template <class T>
struct Ladder {
  using Tables = HistoryTables<T>;
  static constexpr int kSlow = Tables::kSlowModes;

  int count;

  // Calls use(q, s_q, c_q) for every mode of order a, each in one member of the team.
  template <class F>
  FDE_DEVICE void each(const Team& team, Dual a, F use) const {
    Dual slow[kSlow];
    slow_coefficients(a, slow);
    const Dual fast = sin(a * kPi) * (Tables::kSpacing / kPi);
    for (int q = team.rank; q < count; q += team.size) {
      const Dual c = q < kSlow ? slow[q] : fast * exp((1 - a) * log_rate(q));
      use(q, q < kSlow ? slow_node(q) * std::exp(log_rate(kSlow - 1)) : std::exp(log_rate(q)), c);
    }
  }

  // c exp(-s t), integrated against a box, a hat, and the half of x_0's hat that is before t = 0.
  FDE_DEVICE static Mode mode(double s, Dual c) {
    const double box = -std::expm1(-s) / s;
    double half_hat = (1 - box) / s;
    if (s < 0.05) {
      half_hat = 0;
      for (int k = 10; k >= 2; --k) half_hat = (1 - s * half_hat) * (1.0 / k);
    }
    return {s, std::exp(-s), {c * box, c * (box * box)}, c * -half_hat};
  }

 private:
  // The ladder of rates. Rung kSlow - 1 and all below it are the slow modes.
  FDE_DEVICE double log_rate(int q) const {
    return std::log(Tables::kFastest) - Tables::kSpacing * (count - 1 - q);
  }
  FDE_DEVICE static double slow_node(int q) {
    return 0.5 - 0.5 * std::cos(kPi * (q + 0.5) / kSlow);
  }

  // sin(pi x) / pi / (1 - exp(-kSpacing x)), whose zero and pole cancel at x = 0.
  FDE_DEVICE static Dual sine_over_expm1(Dual x) {
    const Dual angle = x * kPi, step = x * Tables::kSpacing;
    if (std::abs(x.value) > 1e-2) return sin(angle) / (expm1(-step) * -kPi);
    const Dual z = angle * angle, w = step * step;
    return (1 - z / 6 * (1 - z / 20 * (1 - z / 42))) * (1 + step / 2 + w / 12 * (1 - w / 60)) /
           Tables::kSpacing;
  }

  // Coefficients at the Chebyshev rates with the same moments as the slow rungs.
  FDE_DEVICE void slow_coefficients(Dual a, Dual (&c)[kSlow]) const {
    const Dual top = exp((1 - a) * log_rate(kSlow - 1)) * Tables::kSpacing;
    double node[kSlow];
    FDE_UNROLL_BY(1)
    for (int k = 0; k < kSlow; ++k) {
      node[k] = slow_node(k);
      // The k-th moment is a geometric series, times sin(pi a) / pi.
      const Dual ratio = sine_over_expm1((k + 1) - a);
      c[k] = top * (k % 2 ? -ratio : ratio);
    }
    // The Vandermonde system, by Bjorck and Pereyra's recurrences.
    for (int k = 0; k < kSlow - 1; ++k) {
      for (int i = kSlow - 1; i > k; --i) c[i] = c[i] - c[i - 1] * node[k];
    }
    for (int k = kSlow - 2; k >= 0; --k) {
      for (int i = k + 1; i < kSlow; ++i) c[i] = c[i] * (1 / (node[i] - node[i - k - 1]));
      for (int i = k; i < kSlow - 1; ++i) c[i] = c[i] - c[i + 1];
    }
  }
};

// Fills the tables for the orders `alpha` and the step `h`.
template <class T>
struct MakeHistoryTables {
  using Tables = HistoryTables<T>;

  Tables tables;
  const double* alpha;
  double log_h;

  explicit MakeHistoryTables(Call& call)
      : tables(call, true),
        alpha(call.array<double>("alpha", tables.orders)),
        log_h(std::log(call.real("h"))) {}

  Geometry geometry(const Limits& limits) const {
    const int64_t tasks = Team::kOnGpu ? lesser(tables.orders, 16 * limits.workers)
                                       : spread(tables.orders, 16, limits).tasks;
    return {tasks, 128, int64_t(tables.modes * sizeof(Mode))};
  }

  FDE_DEVICE void operator()(Team& team) const {
    Mode* modes = reinterpret_cast<Mode*>(team.shared);
    for (int64_t order = team.task; order < tables.orders; order += team.tasks) {
      const Dual a(alpha[order], 1), scale = exp(a * log_h);
      Ladder<T>{tables.modes}.each(team, a, [&](int q, double rate, Dual c) {
        modes[q] = Ladder<T>::mode(rate, c * scale);
      });
      team.sync();
      if (order == 0) write_powers(team, modes);
      write_weights(team, modes, a, scale, tables.weights + order * tables.per_order());
      team.sync();
    }
  }

 private:
  FDE_DEVICE void write_powers(Team& team, const Mode* modes) const {
    // Far below rounding, and zero keeps slow subnormal numbers out of the sums.
    auto flushed = [](double x) { return x < 1e-20 ? 0.0 : x; };
    for (int q = team.rank; q < tables.modes; q += team.size) {
      double power = 1;
      for (int i = 0; i <= kBlock; ++i, power *= modes[q].decay) {
        tables.powers[q * (kBlock + 1) + i] = T(flushed(power));
      }
      const double per_block = flushed(std::exp(-modes[q].rate * kBlock));
      tables.rates[q] = modes[q].rate;
      tables.rates[tables.modes + q] = per_block;
      power = 1;
      for (int64_t block = 0; block < tables.blocks(); ++block) {
        tables.fading(block)[q] = T(power);
        power = flushed(power * per_block);
      }
    }
  }

  FDE_DEVICE void write_weights(Team& team, const Mode* modes, Dual a, Dual scale, T* to) const {
    auto write = [&](int rule, int index, Dual weight) {
      to[rule * tables.row() + index] = T(weight.value);
      to[(kRules + rule) * tables.row() + index] = T(weight.slope);
    };
    for (int q = team.rank; q < tables.modes; q += team.size) {
      for (int rule = 0; rule < kRules; ++rule) {
        write(rule, Tables::kGains + q, modes[q].gain[rule]);
        write(rule, tables.start_gains() + q, rule == kTrapezoid ? modes[q].start_gain : 0);
      }
    }
    for (int rule = team.rank; rule < kRules; rule += team.size) {
      Dual near[kBlock];
      for (int q = 0; q < tables.modes; ++q) {
        Dual term = modes[q].gain[rule];
        FDE_UNROLL
        for (int lag = 1; lag < kBlock; ++lag)
          near[lag] = near[lag] + (term = term * modes[q].decay);
      }
      const Closest closest(a, scale);
      near[0] = closest.lag_zero[rule];
      FDE_UNROLL
      for (int lag = 0; lag < kBlock; ++lag) write(rule, lag, near[lag]);
      write(rule, Tables::kNewest, rule == kTrapezoid ? closest.newest : 0);
    }
  }
};

}  // namespace fdefast
