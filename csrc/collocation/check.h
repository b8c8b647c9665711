// The global error of a solution, from a second one with fewer nodes on the same panels.
//
// Each has a history of its own, so their difference holds whatever the problem has made of earlier
// errors. It overstates the error of the solution with more nodes.
#pragma once

#include "collocation/noise.h"

namespace fdefast::collocation {

class Check {
 public:
  Stepper stepper;
  double held_until = kInfinity;  // when the difference first passed the tolerance

  Check(const Stepper& solution, bool wants_slopes)
      : stepper(solution.system, *solution.system.plan.check, solution.track.start.data(),
                solution.track.slope.data(), wants_slopes),
        solution_(solution.track),
        system_(solution.system),
        transfer_(system_.plan.method.nodes, system_.plan.check->nodes),
        n_(solution_.n),
        difference_(n_) {}

  // Solves the panel that the solution has just solved. Returns whether it can go on.
  bool follow(const Panel& panel) {
    if (lost_) return false;
    Track& track = stepper.track;
    stepper.open(panel);
    for (int i = 0; i < track.s; ++i)
      combine(transfer_.values[i], solution_.s, solution_.k.data(), n_, &track.k[i * n_]);
    guess_ = track.k;
    lost_ = !stepper.converges(true, guess_.data());
    ++steps_;
    // What happens between outputs shows at the next one, if it matters.
    if (!lost_ && system_.plan.next_output(panel.start, system_.first_row, system_.columns.rows) <=
                      panel.end) {
      each_pack(n_, [&](size_t c) {
        auto gap = [&](size_t own, size_t other) {
          return math::abs(load(&track.states[own + c]) - load(&solution_.states[other + c]));
        };
        const Wide at_start = panel.onset == kSmooth ? gap(0, 0) : Wide{};
        const Wide at_ends = greater(at_start, gap(track.s * n_, solution_.s * n_));
        store(&difference_[c], greater(load(&difference_[c]), at_ends));
      });
    }
    if (held_until == kInfinity && error() > 1) held_until = panel.start;
    return !lost_;
  }

  // The largest difference so far, relative to the tolerance.
  double error() const {
    const Plan& plan = system_.plan;
    Largest largest;
    each_pack(n_, [&](size_t c) {
      const Wide peak = greater(load(&solution_.peak[c]), solution_.magnitude(c));
      const Wide size = greater(peak, load(&system_.least_size[c]));
      // The noise of the panels adds up as a random walk.
      const Wide noise = load(&system_.noise[c]) * std::sqrt(double(steps_));
      largest.see(load(&difference_[c]) /
                  (plan.check_rtol * size + plan.check_atol + noise + kTiny));
    });
    return lost_ ? kInfinity : largest.value();
  }

 private:
  const Track& solution_;
  const System& system_;
  const Transfer transfer_;
  const size_t n_;
  Vector difference_, guess_;
  int64_t steps_ = 0;
  bool lost_ = false;
};

}  // namespace fdefast::collocation
