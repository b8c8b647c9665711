// A collocation solution that is advanced one given panel at a time.
#pragma once

#include "collocation/plan.h"
#include "collocation/track.h"

namespace fdefast::collocation {

// Rows of the batch that share their panels, and f for them.
class System {
 public:
  const Plan& plan;
  Crew& crew;
  const int64_t first_row;
  const Columns columns;
  Vector noise;       // for each column, the error on a panel that rounding in f puts a floor under
  Vector least_size;  // of each column, for its tolerance; see allow_for_spread_rounding
  int64_t evaluations = 0;
  Progress progress;
  Sparsity sparsity;

  // With `jitter`, f's arguments and values are moved by up to that share, as other rounding would.
  System(const Plan& plan, Crew& crew, Field& field, int64_t first_row, int rows, double jitter = 0)
      : plan(plan),
        crew(crew),
        first_row(first_row),
        columns{rows, plan.width},
        noise(columns.stride()),
        least_size(noise.size()),
        progress(crew),
        sparsity(progress),
        field_(field),
        factors_(jitter ? kMostStages * noise.size() : 0) {
    // What a float32 f returns loses its digits near the underflow.
    if (plan.eps > 1e-10) std::fill(noise.begin(), noise.end(), kFloatUnderflow);
    uint32_t random = 1;
    for (double& factor : factors_) factor = 1 + jitter * next_random(random);
  }

  void evaluate(const Points& points, const double* y, double* out) {
    evaluations += points.count;
    if (factors_.empty()) return field_.evaluate(points, y, out);
    Vector moved(y, y + size_t(points.count) * noise.size());
    for (size_t i = 0; i < moved.size(); ++i) moved[i] *= factors_[i];
    field_.evaluate(points, moved.data(), out);
    for (size_t i = 0; i < moved.size(); ++i) out[i] *= factors_[factors_.size() - 1 - i];
  }

  // Calls body(first, largest) for each row, with its first column and the largest of `sizes` in
  // it.
  template <class F>
  void each_row(const Vector& sizes, F body) const {
    for (int first = 0; first < columns.count(); first += columns.width)
      body(first, *std::max_element(&sizes[first], &sizes[first] + columns.width));
  }

 private:
  static constexpr double kFloatUnderflow = 1e-33;

  Field& field_;
  Vector factors_;
};

class Stepper {
 public:
  System& system;
  Scheme scheme;
  Track track;
  StageSolver solver;
  Points points{};  // the nodes of the current panel
  // 1 for each column whose order is near 1; empty if none is. At an order a, the memory keeps a
  // column from falling far below |1 - a| of its peak.
  Vector can_dip;

  // `dy0` may be null. With `wants_slopes`, Track::order_slope works.
  Stepper(System& system, const Method& method, const double* y0, const double* dy0,
          bool wants_slopes)
      : system(system),
        scheme(method, system.plan.orders_from(system.first_row), system.columns.count(),
               wants_slopes, system.progress),
        track(scheme, scheme.order_of),
        solver(scheme, system.columns, system.plan.settings(false), system.sparsity),
        absolute_(track.n),
        sizes_(track.n) {
    std::copy_n(y0, system.columns.count(), track.start.begin());
    if (dy0) std::copy_n(dy0, system.columns.count(), track.slope.begin());
    track.begin();
    for (int c = 0; !method.variable && c < system.columns.count(); ++c) {
      if (std::abs(1 - scheme.orders[scheme.order_of[c]]) > system.plan.tuning.dip_depth) continue;
      can_dip.resize(track.n);
      can_dip[c] = 1;
    }
  }

  // Gets ready for a panel, with a guess at K in the track.
  void open(const Panel& panel) {
    const Plan& plan = system.plan;
    system.progress.report(panel.start / plan.method.span);
    points = plan.nodes_of(panel, scheme.method.nodes);
    if (plan.method.variable) {
      plan.mailbox.post(points);
      ask(system.crew, kOrders);
      std::memcpy(&points, plan.mailbox.points, sizeof(Points));
    }
    scheme.prepare(plan.length(panel), points.orders);
    track.open(panel.start);
    share_ = plan.iteration_share(panel), finest_polish_ = plan.finest_polish(panel);
  }

  // Solves the open panel's equations. If it `must`, an approximation will do, which the check
  // then judges.
  bool converges(bool must = false, const double* close_guess = nullptr) {
    const Plan& plan = system.plan;
    for (size_t c = 0; c < track.n; ++c) {
      absolute_[c] = share_ * plan.atol + 0.1 * system.noise[c];
      sizes_[c] = greater(track.scale[c], 0.01 * system.noise[c] / plan.eps);
    }
    // What grows back from a dip brings its relative error with it.
    const double relative = share_ * plan.rtol;
    const double goal = can_dip.empty() ? plan.polish : lesser(plan.polish, relative);
    const double polish = goal > 0 ? greater(goal, finest_polish_) : 0;
    const Equations equations{
        [&](const double* y, double* out) { system.evaluate(points, y, out); },
        track.known.data(),
        track.states.data(),
        track.k.data(),
        track.y(),
        track.scale.data(),
        absolute_.data(),
        greater(relative, plan.eps),
        polish,
        sizes_.data(),
        close_guess};
    return must ? solver.solve_or_approach(equations) : solver.solve(equations);
  }

  // Turns a change in K over the panel into the change in Y, which stiffness damps.
  void to_effect(Vector& change) const {
    double gain = 0;
    for (int c = 0; c < system.columns.count(); ++c) {
      if (c == 0 || scheme.orders.size() > 1) gain = scheme.gain(c);
      const double stiffness = solver.stiffness(c);
      change[c] *= stiffness > 0 ? gain / (1 + gain * stiffness) : gain;
    }
  }

 private:
  Vector absolute_, sizes_;
  double share_ = 0, finest_polish_ = 0;
};

}  // namespace fdefast::collocation
