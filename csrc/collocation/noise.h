// The floors under the error of a faint column.
//
// A column may be little but the difference of larger ones, as at a node of a wave. It is then
// known only to their rounding, whatever its own size. Or it lies ahead of a front, and rises from
// zero as so high a power of t that no step resolves it in its own size.
#pragma once

#include "collocation/stepper.h"

namespace fdefast::collocation {

// The most that a column's noise can be, in roundings of the largest column of its row.
constexpr double kMostRoundings = 16;

// Columns that start at zero are held to this share of the largest in their row.
constexpr double kAheadOfFronts = 0x1p-52;

inline void allow_for_fronts(Stepper& stepper) {
  System& system = stepper.system;
  const Track& track = stepper.track;
  if (!system.plan.allows_fronts || system.columns.width == 1) return;
  system.each_row(track.scale, [&](int first, double largest) {
    for (int c = first; c < first + system.columns.width; ++c) {
      if (track.start[c] == 0) system.noise[c] = greater(system.noise[c], kAheadOfFronts * largest);
    }
  });
}

// Whether that allowance has decided for a column which is in units of its own. The columns along
// a front come in every size, but those leave a wide gap.
inline bool hides_a_small_column(const Stepper& stepper) {
  constexpr double kGap = 1e6;
  const System& system = stepper.system;
  const Track& track = stepper.track;
  bool hides = false;
  system.each_row(track.peak, [&](int first, double largest) {
    double below = 0, above = kInfinity;
    for (int c = first; c < first + system.columns.width; ++c) {
      const double peak = track.peak[c];
      const bool is_covered = track.start[c] == 0 &&
                              system.plan.rtol * peak + system.plan.atol < kAheadOfFronts * largest;
      is_covered ? below = greater(below, peak) : above = peak > 0 ? lesser(above, peak) : above;
    }
    hides |= below > 0 && above > kGap * below;
  });
  return hides && system.plan.allows_fronts;
}

// Near a node of a stiff field, a column feels the rounding of all that diffuses to it. It then
// counts as large enough for that to be within its tolerance, but no larger than those columns.
inline void allow_for_spread_rounding(Stepper& stepper) {
  constexpr double kMargin = 10;  // over what the iteration may leave
  System& system = stepper.system;
  const Iterate& last = stepper.solver.last();
  for (size_t c = 0; c < last.spread.rounding.size(); ++c) {
    const double needed = kMargin * last.spread.rounding[c] / system.plan.rtol;
    const double size = lesser(needed, last.spread.size[c]);
    system.least_size[c] = greater(system.least_size[c], size);
    stepper.track.scale[c] = greater(stepper.track.scale[c], size);
  }
}

// That rounding, relative even to their tolerance; 0 where it cannot matter. It is measured, since
// many stencils sum exactly.
inline double measure_spread_rounding(Stepper& stepper, uint32_t& random) {
  System& system = stepper.system;
  const Plan& plan = system.plan;
  const Iterate& last = stepper.solver.last();
  auto norm = [&](const double* errors) {
    double largest = 0;
    for (size_t c = 0; c < last.spread.rounding.size(); ++c) {
      const double size = greater(stepper.track.scale[c], last.spread.size[c]);
      const double allowed = plan.check_rtol * size + plan.check_atol + system.noise[c] + kTiny;
      largest = greater(largest, std::abs(errors[c]) / allowed);
    }
    return largest;
  };
  if (norm(last.spread.rounding.data()) <= 1) return 0;
  Vector moved = last.point, effect(moved.size()), norms;
  for (double& y : moved) y += y * plan.eps * next_random(random);
  system.evaluate(stepper.points, moved.data(), effect.data());
  for (size_t i = 0; i < effect.size(); ++i) effect[i] -= last.value[i];
  stepper.solver.to_sparse_effect(effect);
  for (int node = 0; node < last.s; ++node) norms.push_back(norm(&effect[node * last.n]));
  std::sort(norms.begin(), norms.end());
  return norms[last.s / 2];
}

// Raises System::noise to what moving f's arguments by a few roundings does to the solved panel.
inline void measure_noise(Stepper& stepper, const Panel& panel, uint32_t& random) {
  constexpr double kShift = 4;  // roundings
  System& system = stepper.system;
  const Plan& plan = system.plan;
  const Vector& peak = stepper.track.peak;
  const size_t n = peak.size();
  Vector cap;
  system.each_row(peak, [&](int first, double largest) {
    for (int c = first; c < first + plan.width; ++c) {
      if (plan.rtol * peak[c] >= plan.eps * largest || kMostRoundings * peak[c] >= largest)
        continue;
      cap.resize(n);
      cap[c] = kMostRoundings * plan.eps * largest;
    }
  });
  if (cap.empty()) return;

  // Both evaluations move y alike, and t in opposite ways. Their mean leaves out what is smooth in
  // t, and the lesser of them what is a jump.
  auto shift = [&] { return kShift * plan.eps * next_random(random); };
  const Vector& value = stepper.solver.last().value;
  Vector moved = stepper.solver.last().point, shifted[2] = {value, value}, effect(n);
  for (double& y : moved) y += y * shift();
  Points points[2] = {stepper.points, stepper.points};
  for (int i = 0; i < stepper.scheme.s; ++i) {
    const double offset = stepper.points.offsets[i], step = stepper.points.times[i] * shift();
    for (int k = 0; k < 2; ++k) points[k].set(i, panel, plan.t0, offset + (k ? step : -step));
  }
  system.evaluate(points[0], moved.data(), shifted[0].data());
  if (plan.probes_outputs) {
    system.evaluate(points[1], moved.data(), shifted[1].data());
  } else {
    shifted[1] = shifted[0];  // f does not read t
  }
  for (size_t first = 0; first < value.size(); first += n) {
    each_pack(n, [&](size_t c) {
      const Wide own = load(&value[first + c]);
      const Wide a = load(&shifted[0][first + c]) - own, b = load(&shifted[1][first + c]) - own;
      const Wide change = lesser(lesser(math::abs(a), math::abs(b)), math::abs(a + b) / 2);
      store(&effect[c], greater(load(&effect[c]), change));
    });
  }
  stepper.to_effect(effect);
  for (size_t c = 0; c < n; ++c)
    system.noise[c] =
        greater(system.noise[c], lesser(cap[c], plan.tuning.noise_margin * effect[c]));
}

}  // namespace fdefast::collocation
