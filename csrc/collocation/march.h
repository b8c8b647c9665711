// Takes a solution from the start to the end: by steps that it chooses, fixed ones, or given ones.
#pragma once

#include "collocation/controller.h"
#include "collocation/local_error.h"
#include "collocation/noise.h"
#include "collocation/watchdog.h"

namespace fdefast::collocation {

class March {
 public:
  using Accept = std::function<void(const Panel&)>;
  // Of whatever else the panels must resolve, relative to its tolerance.
  using FurtherError = std::function<double(const Panel&, const LocalError&)>;

  int64_t accepted = 0, rejected = 0;
  double spread_rounding = 0;  // the largest result of measure_spread_rounding

  // Calls accept(panel) on each solved panel that stands.
  March(Stepper& stepper, Accept accept)
      : stepper_(stepper),
        system_(stepper.system),
        plan_(system_.plan),
        accept_(std::move(accept)) {}

  // A stop between two points of the grid cuts that step in two.
  void by_fixed_steps() {
    const std::vector<Stop> stops = plan_.stops_of(system_.first_row, system_.columns.rows);
    double t = 0;
    int64_t next = 1;
    for (auto from = stops.begin(), to = from + 1; to != stops.end(); ++from, ++to) {
      while (t < to->offset) {
        const double point = plan_.max_step * next, end = lesser(point, to->offset);
        // The last output may lie beyond the last step, by rounding.
        const Panel panel{t, end == plan_.method.span ? kInfinity : end, from->after, to->before,
                          kSmooth};
        stepper_.open(panel);
        if (!stepper_.converges()) fail(kDiverged, panel);
        close(panel);
        next += end == point, t = end;
      }
    }
  }

  void by_given_steps(const Panel* panels, int64_t count) {
    for (const Panel* panel = panels; panel < panels + count; ++panel) take(*panel, kMostHalvings);
  }

  void adaptively(const FurtherError& further_error = nullptr) {
    const std::vector<Stop> stops = plan_.stops_of(system_.first_row, system_.columns.rows);
    StepController controller(plan_.tuning, stepper_.scheme.s);
    LocalError local_error(stepper_);
    Watchdog watchdog(stepper_);
    Singularity singularity{};
    double t = 0, h = 0;
    // The first step after each kind of stop. Kinks in an input, or doses, tend to be alike.
    double first_steps[kMovingJump + 1];
    std::fill_n(first_steps, kMovingJump + 1, plan_.tuning.first_step * plan_.method.span);

    for (auto from = stops.begin(), to = from + 1; to != stops.end(); ++from, ++to) {
      if (from->onset != kSmooth) {
        singularity = singularity_at(t);
        controller.restart();
        h = first_steps[int(from->onset)];
        if (from->onset == kMovingJump)
          h = plan_.tuning.first_step *
              plan_.window_after(t, system_.first_row, system_.columns.rows);
      }
      watchdog.restart(t);
      while (t < to->offset) {
        const double least_step = greater(kRoundingOfTime * t, kTiny);
        h = lesser(greater(h, least_step), plan_.max_step);
        // Two even steps to a stop are better than a long one and a sliver.
        const double left = to->offset - t;
        const double end = left <= h + least_step ? to->offset : t + lesser(h, left / 2);
        const Panel panel{t, end, from->after, to->before, t == from->offset ? from->onset : 0};

        double error = attempt(panel, local_error, singularity);
        // At a jump in f the steps shrink to the rounding of time, and must then go on regardless.
        const bool is_least = h <= least_step;
        if (further_error && (error <= 1 || (is_least && error < kInfinity)))
          error = greater(error, further_error(panel, local_error));
        if (is_least && error == kInfinity) fail(kCollapsed, panel);
        watchdog.see(t, is_least && error > 1);
        if (error > 1 && !is_least) {
          h = controller.after_rejection(panel.h(), error);
          ++rejected;
          continue;
        }
        h = controller.after_acceptance(panel.h(), error);
        if (is_least) h = greater(h, 2 * least_step * (error <= 1));
        if (panel.onset != kSmooth && t > 0) first_steps[int(panel.onset)] = h;
        close(panel);
        t = end;
      }
    }
  }

 private:
  static constexpr double kRoundingOfTime = 0x1p-51;
  // Outputs further than this share of the span from a singularity do not change the steps.
  static constexpr double kNearOutput = 1e-4;
  static constexpr int kStepsBetweenNoise = 4, kMostHalvings = 6;

  // Halves a given panel where the iteration leaves f's domain.
  void take(const Panel& panel, int halvings) {
    stepper_.open(panel);
    allow_for_fronts(stepper_);
    if (stepper_.converges(true)) {
      see_spread_rounding(panel);
      measure_noise(stepper_, panel, random_);
      return close(panel);
    }
    Panel first = panel, second = panel;
    first.end = second.start = panel.start + panel.h() / 2, second.onset = kSmooth;
    if (!halvings || first.h() <= kRoundingOfTime * panel.start) fail(kNotFinite, panel);
    take(first, halvings - 1);
    take(second, halvings - 1);
  }

  // Solves a panel. Returns its error relative to the tolerance; infinity if it has no solution.
  double attempt(const Panel& panel, LocalError& local_error, const Singularity& singularity) {
    stepper_.open(panel);
    allow_for_fronts(stepper_);
    if (!stepper_.converges()) return kInfinity;
    see_spread_rounding(panel);
    if ((accepted + rejected) % kStepsBetweenNoise == 1) measure_noise(stepper_, panel, random_);
    const double error = local_error.estimate(panel, singularity);
    if (error > 1 || !plan_.probes_outputs) return error;
    const double at_outputs = local_error.at_outputs(panel);
    return at_outputs > 1 ? at_outputs : error;
  }

  void see_spread_rounding(const Panel& panel) {
    allow_for_spread_rounding(stepper_);
    if (!accepted) return;  // the first attempts may be far longer than any step will be
    spread_rounding = greater(spread_rounding, measure_spread_rounding(stepper_, random_));
    if (spread_rounding > 1) fail(kNeedsDouble, panel);
  }

  Singularity singularity_at(double t) const {
    const double next = plan_.next_output(t, system_.first_row, system_.columns.rows);
    return {t, lesser(next - t, kNearOutput * plan_.method.span)};
  }

  void close(const Panel& panel) {
    accept_(panel);
    stepper_.track.close();
    ++accepted;
  }

  [[noreturn]] void fail(Outcome outcome, const Panel& panel) const {
    throw Failure{stepper_.solver.saw_finite ? outcome : kNotFinite, panel.start};
  }

  Stepper& stepper_;
  System& system_;
  const Plan& plan_;
  const Accept accept_;
  uint32_t random_ = 1;
};

}  // namespace fdefast::collocation
