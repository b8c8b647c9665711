// The weights of the Caputo history sums on an even grid, as sums of the modes of mode_ladder.h.
//
// The modes are exact to rounding for 1 <= t <= steps + 1, and all rules share them. No weight is a
// difference of nearly equal powers. Above order 1 the weights grow, and modes would give the small
// ones only to the rounding of the largest. There the tables hold each weight less the one before,
// from the modes of order a - 1, and the history adds up the sums that they give.
#pragma once

#include "core/mode_ladder.h"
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
  // The rectangle rule has no newest weight: in its place, 1 says that the rows hold differences.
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
    const double log_top = std::log(Tables::kFastest) - Tables::kSpacing * (count - kSlow);
    const ModeLadder<kSlow> ladder{Tables::kSpacing, log_top};
    Dual slow[kSlow];
    ladder.slow_coefficients(a, slow);
    const Dual sine = sin(a * kPi);
    for (int q = team.rank; q < count; q += team.size) {
      use(q, ladder.rate(q), q < kSlow ? slow[q] : ladder.fast_coefficient(a, sine, q));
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
      const bool grows = a.value > 1;
      Ladder<T>{tables.modes}.each(team, a - grows, [&](int q, double rate, Dual c) {
        modes[q] = Ladder<T>::mode(rate, c * scale * (grows ? std::expm1(rate) / rate : 1));
      });
      team.sync();
      if (grows && team.rank == 0) mend_first_differences(modes, a, scale);
      team.sync();
      if (order == 0) write_powers(team, modes);
      write_weights(team, modes, a, scale, tables.weights + order * tables.per_order());
      team.sync();
    }
  }

 private:
  // The first differences reach the singularity too. The fastest mode is gone after one step, so it
  // can make up what they lack.
  FDE_DEVICE void mend_first_differences(Mode* modes, Dual a, Dual scale) const {
    const Closest closest(a, scale);
    const Dual two = exp(a * std::log(2.0)), three = exp(a * std::log(3.0));
    Dual rectangle = closest.lag_zero[kRectangle] * (two - 2);
    Dual trapezoid = closest.newest * (three * 3 - two * 6 + 3);
    Dual start = closest.newest * a - closest.lag_zero[kTrapezoid];
    for (int q = 0; q < tables.modes; ++q) {
      rectangle = rectangle - modes[q].gain[kRectangle] * modes[q].decay;
      trapezoid = trapezoid - modes[q].gain[kTrapezoid] * modes[q].decay;
      start = start - modes[q].start_gain * modes[q].decay;
    }
    Mode& fastest = modes[tables.modes - 1];
    fastest.gain[kRectangle] = fastest.gain[kRectangle] + rectangle / fastest.decay;
    fastest.gain[kTrapezoid] = fastest.gain[kTrapezoid] + trapezoid / fastest.decay;
    fastest.start_gain = fastest.start_gain + start / fastest.decay;
  }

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
      write(rule, Tables::kNewest, rule == kTrapezoid ? closest.newest : Dual(a.value > 1));
    }
  }
};

}  // namespace fdefast
