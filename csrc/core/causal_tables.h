// The modes of history_tables.h, laid out for sums over chunks of an even grid.
#pragma once

#include "core/causal_tile.h"

namespace fdefast {

// A rule of the even grid alone: w[k] = h^a Gamma(k + a) / (Gamma(a) k!), for a in [0, 1].
constexpr int kGrunwald = kRules;

// Rows are padded with zeros to `width` modes.
template <class T>
struct ChunkTables {
  int64_t orders;
  int length;  // of a chunk; a short series is a single one
  int modes, width;
  T* powers;      // fold, unfold and near
  double* gains;  // decay, start and gain

  // [kChunk][width]: exp(-s_q (length - 1 - j)), what step j leaves in mode q at the chunk's end.
  FDE_INLINE T* fold() const { return powers; }
  // [width][kChunk]: exp(-s_q (i + 1)), what mode q at the chunk's start adds to step i.
  FDE_INLINE T* unfold() const { return powers + kChunk * width; }
  // w[k] for -kChunk <= k < kChunk, with 0 at negative lags.
  FDE_INLINE T* near(int64_t order) const { return powers + (2 * (width + order) + 1) * kChunk; }
  // exp(-s_q length)
  FDE_INLINE double* decay() const { return gains; }
  // start_gain_q / gain_q, which no order changes, and the same times exp(-s_q).
  FDE_INLINE double* start(bool adjoint) const { return gains + (1 + adjoint) * width; }
  FDE_INLINE double* gain(int64_t order) const { return gains + (3 + order) * width; }

  // With `fresh`, the tables are outputs of the call; otherwise they are among its arguments.
  explicit ChunkTables(Call& call, bool fresh = false) : orders(call.integer("orders")) {
    const int64_t steps = call.integer("steps");
    require(steps > 0 && steps < (int64_t(1) << 31) && orders > 0, "steps or orders out of range");
    length = int(lesser<int64_t>(steps, kChunk));
    modes = HistoryTables<T>::modes_for(double(steps));
    width = round_up(modes, kStrip<T>);
    const int64_t power_count = 2 * (width + orders) * kChunk, count = (3 + orders) * width;
    powers = fresh ? call.output<T>("powers", power_count) : call.array<T>("powers", power_count);
    gains = fresh ? call.output<double>("gains", count) : call.array<double>("gains", count);
  }
};

// Fills the tables for the orders `alpha` and the step `h`; with `slope`, for d/da of the sums.
template <class T>
struct MakeChunkTables {
  using Wide = Pack<double>;

  ChunkTables<T> tables;
  const double* alpha;
  double log_h;
  int rule;
  bool slope, of_slopes;

  explicit MakeChunkTables(Call& call)
      : tables(call, true),
        alpha(call.array<double>("alpha", tables.orders)),
        log_h(std::log(call.real("h"))),
        rule(int(call.integer("rule"))),
        slope(call.integer("slope")),
        of_slopes(call.integer("of_slopes")) {
    require(rule >= 0 && rule <= kGrunwald, "unknown rule");
  }

  Geometry geometry(const Limits& limits) const {
    const int64_t tasks = Team::kOnGpu ? lesser(tables.orders, 4 * limits.workers)
                                       : spread(tables.orders, 16, limits).tasks;
    return {tasks, 256, int64_t((kChunk + 2) * tables.width * sizeof(double))};
  }

  FDE_DEVICE void operator()(Team& team) const {
    double* powers = reinterpret_cast<double*>(team.shared);  // [width][kChunk]: exp(-s_q (i + 1))
    double* rates = powers + kChunk * tables.width;
    double* gains = rates + tables.width;
    for (int64_t order = team.task; order < tables.orders; order += team.tasks) {
      const Dual a(alpha[order], 1), scale = exp((a - double(of_slopes)) * log_h);
      write_gains(team, order, a, scale, rates, gains);
      team.sync();
      if (order == team.task) {
        team.each<double>(tables.width * kChunk, [&](int index) {
          const int q = index / kChunk;
          const Wide lag = make_pack<double>([&](int i) { return index % kChunk + i + 1.0; });
          store(powers + index, q < tables.modes ? flushed_exp(lag * -rates[q]) : Wide{});
        });
        team.sync();
      }
      if (order == 0) write_powers(team, powers);
      write_near(team, tables.near(order), a, scale, powers, gains);
      team.sync();
    }
  }

 private:
  FDE_DEVICE double part(Dual x) const { return slope ? x.slope : x.value; }

  // Far below rounding, and zero keeps slow subnormal numbers out of the sums.
  FDE_DEVICE static Wide flushed_exp(Wide x) { return select(x < -46.0, Wide{}, math::exp(x)); }

  FDE_DEVICE void write_gains(Team& team, int64_t order, Dual a, Dual scale, double* rates,
                              double* gains) const {
    Ladder<T>{tables.modes}.each(team, a, [&](int q, double s, Dual c) {
      const Mode unit = Ladder<T>::mode(s, 1);
      const double box = unit.gain[kRectangle].value, hat = unit.gain[kTrapezoid].value;
      // Euler's beta integral: Grunwald's weights have (e^s - 1)^-a where the kernel has s^-a.
      const Dual shape =
          rule == kGrunwald ? exp(a * -(s + std::log(box))) : Dual(rule == kRectangle ? box : hat);
      rates[q] = s;
      tables.gain(order)[q] = gains[q] = part(c * scale * shape);
      if (order > 0) return;
      tables.start(false)[q] = unit.start_gain.value / hat;
      tables.start(true)[q] = unit.start_gain.value / hat * unit.decay;
    });
    for (int q = tables.modes + team.rank; q < tables.width; q += team.size) {
      tables.gain(order)[q] = 0;
      if (order == 0) tables.start(false)[q] = tables.start(true)[q] = 0;
    }
  }

  FDE_DEVICE void write_powers(Team& team, const double* powers) const {
    for (int index = team.rank; index < tables.width * kChunk; index += team.size) {
      const int q = index / kChunk, lag = index % kChunk + 1;
      tables.unfold()[index] = T(powers[index]);
      if (lag == tables.length) tables.decay()[q] = powers[index];
      // The lag after the chunk's last stands in for lag 0.
      const int step = lag <= tables.length ? tables.length - 1 - lag % tables.length : lag - 1;
      tables.fold()[step * tables.width + q] =
          lag < tables.length ? T(powers[index]) : T(lag == tables.length && q < tables.modes);
    }
  }

  FDE_DEVICE void write_near(Team& team, T* near, Dual a, Dual scale, const double* powers,
                             const double* gains) const {
    team.each<double>(kChunk, [&](int first) {
      Wide sum{};
      for (int q = 0; q < tables.modes; ++q) sum += gains[q] * load(powers + q * kChunk + first);
      for (int i = 0; i < kLanes<double>; ++i) {
        near[first + i - kChunk] = 0;
        if (first + i + 1 < kChunk) near[first + i + 1] = T(lane(sum, i));
      }
    });
    if (team.rank == team.size - 1) {
      near[0] = T(part(rule == kGrunwald ? scale : Closest(a, scale).lag_zero[rule]));
    }
  }
};

}  // namespace fdefast
