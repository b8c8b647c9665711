// Ends a solve that would never finish, with the cause.
#pragma once

#include "collocation/stepper.h"

namespace fdefast::collocation {

class Watchdog {
 public:
  explicit Watchdog(Stepper& stepper) : stepper_(stepper), system_(stepper.system) {}

  // Call after each attempt at a panel from t. `forced` ones fail, but cannot be shortened.
  void see(double t, bool forced) {
    forced_ = forced ? forced_ + 1 : 0;
    if (forced_ > kMostForced) throw Failure{kCollapsed, t};
    if (++attempts_ > kWindow) {
      if (t - window_start_ < kLeastProgress * t) throw Failure{kStalled, t};
      ++windows_;
      if (is_lost_in_rounding()) throw Failure{kRounded, t};
      restart(t);
    }
    // Every jump costs a search, so where f is noisy the solve advances, but far too slowly.
    const Plan& plan = system_.plan;
    if (system_.evaluations - evaluations_ < kEvaluationsBetweenLooks[plan.called]) return;
    const bool is_slow = plan.method.span - t > kLooksToFinish * (t - looked_at_);
    jumpy_looks_ = is_slow && jumps_with_state() ? jumpy_looks_ + 1 : 0;
    evaluations_ = system_.evaluations, looked_at_ = t;
    if (jumpy_looks_ == kMostJumpyLooks) throw Failure{kJumpy, t};
  }

  // Reaching a stop is progress.
  void restart(double t) { attempts_ = 0, window_start_ = t; }

 private:
  static constexpr int kMostForced = 40;          // in a row; a jump needs a few
  static constexpr int kWindow = 2000;            // attempts, in which t must grow
  static constexpr double kLeastProgress = 1e-3;  // by this share
  static constexpr int kEvaluationsBetweenLooks[] = {200000, 4000};  // compiled, called
  static constexpr int kLooksToFinish = 12, kMostJumpyLooks = 5;

  // Above order 1 the history's terms grow with the span, and so does their rounding. It adds up
  // over the steps as a random walk.
  bool is_lost_in_rounding() const {
    const Plan& plan = system_.plan;
    Track& track = stepper_.track;
    for (int c = 0; track.scheme.highest_order() > 1 && c < system_.columns.count(); ++c) {
      const double allowed = plan.rtol * track.scale[c] + plan.atol + system_.noise[c];
      if (track.history_rounding(c) * std::sqrt(windows_ * kWindow) > allowed) return true;
    }
    return false;
  }

  // Bisects a short line through the last state, at each node's time, towards the larger change in
  // f. That change keeps halving unless f jumps.
  bool jumps_with_state() const {
    constexpr double kHalfLength = 0.01;  // of each column's size
    constexpr int kLastHalvings = 6;
    const Plan& plan = system_.plan;
    const Track& track = stepper_.track;
    const size_t n = track.n, size = track.s * n;
    const int halvings = int(std::log2(kHalfLength / (16 * plan.eps)));
    if (halvings < kLastHalvings) return false;

    Vector low(size), step(size), point(size), at_low(size), at_high(size), at_middle(size);
    uint32_t random = 1;
    for (size_t i = 0; i < size; ++i) {
      step[i] = 2 * kHalfLength * track.peak[i % n] * next_random(random);
      low[i] = track.states[i % n] - step[i] / 2;
      point[i] = low[i] + step[i];
    }
    system_.evaluate(stepper_.points, low.data(), at_low.data());
    system_.evaluate(stepper_.points, point.data(), at_high.data());
    auto largest_change = [&] {
      Largest change;
      each_pack(size,
                [&](size_t i) { change.see(math::abs(load(&at_high[i]) - load(&at_low[i]))); });
      return change.value();
    };
    // A jump is harmless if it is lost beside f, or cannot move y by the tolerance.
    double scale = *std::max_element(track.peak.begin(), track.peak.end()) /
                   std::pow(plan.method.span, track.scheme.orders[0]);
    for (double value : at_low) scale = greater(scale, std::abs(value));

    double earlier = 0;
    for (int left = halvings; left > 0; --left) {
      if (left == kLastHalvings) earlier = largest_change();
      for (size_t i = 0; i < size; ++i) point[i] = low[i] + (step[i] /= 2);
      system_.evaluate(stepper_.points, point.data(), at_middle.data());
      for (size_t first = 0; first < size; first += n) {
        double lean = 0;
        for (size_t i = first; i < first + n; ++i)
          lean += std::abs(at_high[i] - at_middle[i]) - std::abs(at_middle[i] - at_low[i]);
        std::copy_n(&at_middle[first], n, lean > 0 ? &at_low[first] : &at_high[first]);
        if (lean > 0) std::copy_n(&point[first], n, &low[first]);
      }
    }
    return largest_change() > greater(earlier / 4, greater(plan.rtol, 100 * plan.eps) * scale);
  }

  Stepper& stepper_;
  System& system_;
  int forced_ = 0, attempts_ = 0, windows_ = 0, jumpy_looks_ = 0;
  int64_t evaluations_ = 0;
  double window_start_ = 0, looked_at_ = 0;
};

}  // namespace fdefast::collocation
