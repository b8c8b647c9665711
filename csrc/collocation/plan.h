// A solve's settings, and where its outputs fall.
#pragma once

#include <optional>

#include "collocation/fields.h"
#include "collocation/stage_solver.h"

namespace fdefast::collocation {

// The constants of step control. fdefast/_solver/tuning.py has their values and meanings.
struct Tuning {
  double first_step, target_error, least_factor, most_factor, defect_weight, iteration_share;
  double unseen_weight, dip_depth, dip_rate, noise_margin;
};

// A time at which a panel must end. f is on one side of it at `before`, on the other at `after`.
struct Stop {
  double offset, before, after, onset;
  double row;  // negative if it holds for all
};

constexpr double kSameTime = 0x1p-50;  // times that differ by this share differ by rounding

struct Plan {
  Method method;
  std::optional<Method> check;  // with fewer nodes
  Tuning tuning;
  int64_t batch, time_rows, time_count, stop_count;
  int width;
  int64_t steps;  // of length max_step, or 0 where the error is controlled
  double t0, eps, max_step;
  double rtol, atol;              // of each panel
  double check_rtol, check_atol;  // of the whole
  double polish;      // how closely the equations are solved, relative to the current state
  double most_bytes;  // that may be kept for the adjoint
  bool called, probes_outputs, may_jump, allows_fronts;
  const double* times;  // (1 or batch, time_count), from the first
  const Stop* stops;    // in order, from the start to the end
  const double* alpha;  // (batch, width)
  Mailbox mailbox;

  explicit Plan(Call& call)
      : method(call, Nodes(call, "stages", "nodes")),
        tuning(*reinterpret_cast<const Tuning*>(
            call.array<double>("tuning", sizeof(Tuning) / sizeof(double)))),
        batch(call.integer("batch")),
        time_rows(call.integer("time_rows")),
        time_count(call.integer("time_count")),
        stop_count(call.integer("stop_count")),
        width(call.integer("width")),
        steps(call.integer("steps")),
        t0(call.real("t0")),
        eps(call.real("eps")),
        max_step(call.real("max_step")),
        rtol(call.real("rtol")),
        atol(call.real("atol")),
        check_rtol(call.real("check_rtol")),
        check_atol(call.real("check_atol")),
        polish(call.real("polish")),
        most_bytes(call.real("most_bytes")),
        called(call.integer("called")),
        probes_outputs(call.integer("probes_outputs")),
        may_jump(call.integer("may_jump")),
        allows_fronts(call.integer("allows_fronts")),
        times(call.array<double>("times", time_rows * time_count)),
        stops(reinterpret_cast<const Stop*>(
            call.array<double>("stops", sizeof(Stop) / sizeof(double) * stop_count))),
        alpha(call.array<double>("alpha", method.variable ? 0 : batch * width)),
        mailbox(call, method.nodes.s * batch * width) {
    require(!(called || method.variable) || mailbox.points, "missing array points");
    require(!called || (mailbox.given && mailbox.values), "missing array given or values");
    if (!call.integer("check_stages")) return;
    check.emplace(call, Nodes(call, "check_stages", "check_nodes"));
    check->digits -= 2;  // other modes, so that their error shows in the difference too
  }

  const double* orders_from(int64_t row) const { return alpha ? alpha + row * width : nullptr; }

  // Fixed steps that no stop cuts have one length, to the last bit, so they share their weights.
  double length(const Panel& panel) const {
    if (!steps) return panel.h();
    const double end = lesser(panel.end, method.span), h = end - panel.start;
    return std::abs(h - max_step) <= kSameTime * end ? max_step : h;
  }

  Points nodes_of(const Panel& panel, const Nodes& nodes) const {
    Points points;
    for (int i = 0; i < nodes.s; ++i)
      points.set(i, panel, t0, panel.start + length(panel) * nodes.at[i]);
    return points;
  }

  // Of a panel's equations. The iteration's errors add up over the panels, but those that grow
  // geometrically from the start are few.
  double iteration_share(const Panel& panel) const {
    constexpr double kLeast = 1e-3;
    const double share = greater(1 / method.span, tuning.iteration_share / panel.end) * panel.h();
    return steps ? 1 : std::clamp(share, kLeast, tuning.iteration_share);
  }

  // Finer than this, a panel's equations gain nothing over the rounding of f on all panels.
  double finest_polish(const Panel& panel) const {
    return greater(eps * panel.h() / method.span, 0x1p-50);
  }

  // The relative and the polishing goal of an adjoint's or a tangent's equations. Only the first
  // must be met, since f may round more coarsely than its dtype says.
  std::pair<double, double> linear_goals(const Panel& panel) const {
    const double finer = lesser(iteration_share(panel) * rtol, polish);
    return {greater(tuning.iteration_share * rtol, 2 * eps),
            steps ? 0 : greater(finer, finest_polish(panel))};
  }

  // A derivative that has decayed by this factor is about to underflow in a float32 f.
  double underflow() const { return eps > 1e-10 ? 1e-20 : 0; }

  IterationSettings settings(bool adjoint) const {
    return {eps, called || steps, called, adjoint, adjoint || steps > 0, may_jump && !adjoint};
  }

  // Calls body(row, rows, index, offset) for each output after the first that falls into the panel.
  // `rows` rows of the tile, from `row` on, share it.
  template <class F>
  void each_output(const Panel& panel, int64_t first_row, int rows, F body) const {
    const int sharing = time_rows == 1 ? rows : 1;
    for (int row = 0; row < rows; row += sharing) {
      const double* own = times + (time_rows == 1 ? 0 : (first_row + row) * time_count);
      int64_t index = std::upper_bound(own + 1, own + time_count, panel.start) - own;
      for (; index < time_count && own[index] <= panel.end; ++index)
        body(row, sharing, index, own[index]);
    }
  }

  // The first output of these rows after `offset`.
  double next_output(double offset, int64_t first_row, int rows) const {
    double next = kInfinity;
    for (int row = 0; row < (time_rows == 1 ? 1 : rows); ++row) {
      const double* own = times + (time_rows == 1 ? 0 : (first_row + row) * time_count);
      const double* found = std::upper_bound(own, own + time_count, offset);
      if (found < own + time_count) next = lesser(next, *found);
    }
    return next;
  }

  // A time after a jump over which the adjoint is a straight line, to within the tolerance.
  double window_after(double offset, int64_t first_row, int rows) const {
    const Stop* next = std::partition_point(stops, stops + stop_count - 1, [&](const Stop& stop) {
      return stop.offset - offset <= kSameTime * stop.offset;
    });
    const double distance = lesser(next_output(offset, first_row, rows) - offset, method.span);
    return lesser(std::sqrt(check_rtol) * distance, next->offset - offset);
  }

  // The stops of these rows. Those that only rounding sets apart become one.
  std::vector<Stop> stops_of(int64_t first_row, int rows) const {
    std::vector<Stop> own;
    for (const Stop* stop = stops; stop < stops + stop_count; ++stop) {
      if (stop->row >= 0 && (stop->row < first_row || stop->row >= first_row + rows)) continue;
      if (own.empty() || stop->offset - own.back().offset > kSameTime * stop->offset) {
        own.push_back(*stop);
        continue;
      }
      Stop& last = own.back();
      last.before = lesser(last.before, stop->before);
      last.after = greater(last.after, stop->after);
      last.onset = greater(last.onset, stop->onset);
    }
    own.back().offset = method.span;
    return own;
  }
};

}  // namespace fdefast::collocation
