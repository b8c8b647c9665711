// Keeps the gradients under error control.
#pragma once

#include "collocation/kinks.h"

namespace fdefast::collocation {

// The difference to a solve with everything that gets a gradient slightly nudged. It obeys the
// tangent equation, so panels that resolve it give accurate gradients where the values alone would
// allow long ones.
class Twin final : public Companion {
 public:
  Track track;

  // `nudge` is the share by which things have moved.
  Twin(March& march, double nudge, bool of_order, bool minds_kinks)
      : track(march.scheme, march.scheme.order_of),
        march_(march),
        nudge_(nudge),
        of_order_(of_order),
        kinks_(march, track, nudge),
        minds_kinks_(minds_kinks) {}

  double attempt(const Panel& panel) override {
    if (!is_alive_) return 0;
    const double at_kinks = minds_kinks_ ? kinks_.error(panel) : 0;
    point_ = march_.solver.point;
    value_ = march_.solver.value;
    moved_.resize(point_.size());
    const double* last = march_.track.y() + (track.s - 1) * track.n;
    for (int c = 0; c < march_.columns.count(); ++c) {
      const double size = std::abs(last[c]), eps = march_.plan.eps;
      const double natural = nudge_ * march_.rtol() * greater(march_.track.peak[c], size);
      const double rounding =
          eps * greater(12 * march_.track.peak[c], march_.defects.roundings(c) * size);
      track.slack[c] = greater(natural, rounding) + march_.defects.noise[c];
    }
    for (size_t i = 0; of_order_ && i < moved_.size(); ++i)
      moved_[i] = nudge_ * march_.order_slopes()[i];
    track.open(panel, of_order_ ? moved_.data() : nullptr);
    auto f = [&](const double* difference, double* out) {
      for (size_t i = 0; i < moved_.size(); ++i) moved_[i] = point_[i] + difference[i];
      march_.field.evaluate(moved_.data(), out, true);
      for (size_t i = 0; i < moved_.size(); ++i) out[i] -= value_[i];
    };
    const double own = march_.converges(track, f, track.slack) ? march_.error(track) : kInfinity;
    kinks_lead_ = at_kinks > own;
    return greater(at_kinks, own);
  }
  void close() override {
    if (!is_alive_) return;
    if (held_steps_ > 0) {
      --held_steps_;
    } else if (leaves_an_equilibrium()) {
      held_h_ = march_.scheme.h, held_steps_ = kMostHeld;
    }
    track.close();
  }
  // Noise in f passes for kinks. The nudged solution may blow up, or leave f's domain, where the
  // true one does not.
  bool yield() override {
    return std::exchange(kinks_lead_ && minds_kinks_ ? minds_kinks_ : is_alive_, false);
  }
  const double* shift() const override { return is_alive_ ? track.states.data() : nullptr; }

  double longest_step() const override { return held_steps_ > 0 ? held_h_ : kInfinity; }

 private:
  static constexpr int kMostHeld = 2000;  // by then an exponential has overflowed

  // On an unstable equilibrium the tangent grows without end, but the twin only until f bends. The
  // steps that resolved its growth must then be kept.
  bool leaves_an_equilibrium() {
    const size_t last = (track.s - 1) * track.n;
    auto departs = [&](int c) {
      const double size = std::abs(track.y()[last + c]);
      return value_[last + c] == 0 && march_.track.last_k[c] == 0 && track.k[last + c] != 0 &&
             size > greater(track.peak[c], 2 * std::abs(track.start[c]));
    };
    int c = 0;
    while (c < march_.columns.count() && !departs(c)) ++c;
    if (c == march_.columns.count()) return false;
    Vector near(point_.size()), halfway(point_.size());
    for (size_t i = 0; i < moved_.size(); ++i) moved_[i] = point_[i] + track.y()[i] / 2;
    march_.field.evaluate(point_.data(), near.data(), true);
    march_.field.evaluate(moved_.data(), halfway.data(), true);
    for (; c < march_.columns.count(); ++c) {
      const double far = track.k[last + c], bend = far - 2 * halfway[last + c] + near[last + c];
      if (departs(c) && std::abs(bend) > 0.1 * greater(std::abs(far), std::abs(near[last + c])))
        return true;
    }
    return false;
  }

  March& march_;
  const double nudge_;
  const bool of_order_;
  Kinks kinks_;
  Vector point_, value_, moved_;
  bool minds_kinks_, is_alive_ = true, kinks_lead_ = false;
  double held_h_ = 0;
  int held_steps_ = 0;
};

}  // namespace fdefast::collocation
