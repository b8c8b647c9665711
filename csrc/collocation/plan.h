// A solve's settings, and where its outputs fall.
#pragma once

#include "collocation/fields.h"
#include "collocation/stage_solver.h"

namespace fdefast::collocation {

// Panels must end at `offset`. Until then f sees times from `earliest` to `latest` only, which
// keeps it on one side of a jump.
struct Stop {
  double offset, earliest, latest;
};

struct Plan {
  Method method;
  int64_t batch, time_rows, time_count, stop_count;
  int width;
  int64_t steps;  // of length max_step, or 0 where the error is controlled
  double t0, rtol, atol, eps, max_step;
  double watched_from;  // errors before this matter only through what they do later
  double most_bytes;    // that may be kept for the adjoint
  bool called;
  const double* times;  // (1 or batch, time_count), from the first
  const Stop* stops;
  const double* alpha;  // (batch, width)
  Mailbox mailbox;

  explicit Plan(Call& call)
      : method(call),
        batch(call.integer("batch")),
        time_rows(call.integer("time_rows")),
        time_count(call.integer("time_count")),
        stop_count(call.integer("stop_count")),
        width(call.integer("width")),
        steps(call.integer("steps")),
        t0(call.real("t0")),
        rtol(call.real("rtol")),
        atol(call.real("atol")),
        eps(call.real("eps")),
        max_step(call.real("max_step")),
        watched_from(call.real("watched_from")),
        most_bytes(call.real("most_bytes")),
        called(call.integer("called")),
        times(call.array<double>("times", time_rows * time_count)),
        stops(reinterpret_cast<const Stop*>(call.array<double>("stops", 3 * stop_count))),
        alpha(call.array<double>("alpha", method.variable ? 0 : batch * width)),
        mailbox(call, method.nodes.s * batch * width) {
    require(!(called || method.variable) || mailbox.panel, "missing array panel");
    require(!called || (mailbox.points && mailbox.values), "missing array points or values");
  }

  const double* orders_from(int64_t row) const { return alpha ? alpha + row * width : nullptr; }

  StageSolver::Habits habits(bool adjoint) const {
    return {eps, called || steps ? 0.15 : 0.35, called, adjoint, adjoint || steps > 0};
  }

  // Calls body(row, index, weights) for each output after the first that falls into the panel.
  template <class F>
  void each_output(const Panel& panel, int64_t first_row, int rows, F body) const {
    const int sharing = time_rows == 1 ? rows : 1;
    for (int first = 0; first < rows; first += sharing) {
      const double* own = times + (time_rows == 1 ? 0 : (first_row + first) * time_count);
      int64_t index = std::upper_bound(own + 1, own + time_count, panel.start) - own;
      for (; index < time_count && own[index] <= panel.end; ++index) {
        double weights[kMostStages + 1];
        method.nodes.interpolate((own[index] - panel.start) / panel.h, weights);
        for (int row = first; row < first + sharing; ++row) body(row, index, weights);
      }
    }
  }
};

}  // namespace fdefast::collocation
