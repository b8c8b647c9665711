// What one panel adds to the error, relative to the tolerance.
//
// It is the larger of two estimates. The last Legendre coefficients of the states show how well a
// polynomial fits them. The defect, f(t, y(t)) - K(t), shows what f does between the nodes. At the
// panel's start it is Radau IIA's usual estimate (Hairer and Wanner, IV.8), and costs nothing.
#pragma once

#include "collocation/stepper.h"

namespace fdefast::collocation {

// The first estimate, for a pack of columns. The last coefficient alone may be small by chance.
inline Wide truncation_error(const Track& track, size_t c) {
  constexpr double kUsualDecay = 0.1;  // from one coefficient to the next
  const double* tails = track.scheme.method.nodes.tails;
  Wide last{}, before{};
  for (int i = 1; i <= track.s; ++i) {
    const Wide change = load(&track.states[i * track.n + c]) - load(&track.states[c]);
    before += tails[i] * change;
    last += tails[track.s + 1 + i] * change;
  }
  return greater(math::abs(last), kUsualDecay * math::abs(before));
}

// The largest ratio of error(c) to rtol times a column's size plus `absolute`.
template <class F>
double error_norm(Track& track, double rtol, const Vector& absolute, F error_of) {
  constexpr double kFair = 0.25;
  Largest largest;
  each_pack(track.n, [&](size_t c) {
    const Wide error = error_of(c), most = track.magnitude(c), scale = load(&track.scale[c]);
    // A column that leaves zero as a power of t has the same relative error on any first panel. So
    // an attempt that is fairly right sets its size for the shorter ones that follow.
    store(&track.scale[c], select(error < kFair * most, greater(scale, kFair * most), scale));
    largest.see(error / (rtol * greater(scale, most) + load(&absolute[c]) + kTiny));
  });
  return largest.value();
}

// The last time at which the solution was singular, and how soon after it an output may come.
struct Singularity {
  double time, output_distance;
};

class LocalError {
 public:
  explicit LocalError(Stepper& stepper)
      : stepper_(stepper),
        system_(stepper.system),
        plan_(system_.plan),
        track_(stepper.track),
        nodes_(plan_.method.nodes),
        n_(track_.n),
        defect_(n_),
        absolute_(n_),
        spread_(n_),
        weight_(n_),
        growth_(n_) {
    nodes_.lagrange(0, at_start_);
  }

  // Of the stepper's solved panel.
  double estimate(const Panel& panel, const Singularity& singularity) {
    weigh(panel, singularity);
    // Shorter steps do little against the rounding of a stiff field, so the check judges that.
    const Iterate::Spread& spread = stepper_.solver.last().spread;
    for (size_t c = 0; c < spread.rounding.size(); ++c)
      spread_[c] =
          greater(spread_[c], lesser(spread.rounding[c], plan_.check_rtol * spread.size[c]));
    for (size_t c = 0; c < n_; ++c) absolute_[c] = plan_.atol + system_.noise[c] + spread_[c];
    find_defect(panel);
    return greater(norm(), in_dips());
  }

  // The same with the defect at the outputs, so that nothing that the user can see is stepped over.
  double at_outputs(const Panel& panel) {
    const int s = nodes_.s;
    offsets_.clear();
    plan_.each_output(panel, system_.first_row, system_.columns.rows,
                      [&](int, int, int64_t, double offset) { offsets_.push_back(offset); });
    std::sort(offsets_.begin(), offsets_.end());
    offsets_.erase(std::unique(offsets_.begin(), offsets_.end()), offsets_.end());
    if (!offsets_.empty() && offsets_.back() == panel.end) offsets_.pop_back();
    if (offsets_.empty()) return 0;
    std::fill(defect_.begin(), defect_.end(), 0);
    for (Vector* array : {&y_, &k_, &f_}) array->resize(s * n_);
    for (size_t first = 0; first < offsets_.size(); first += s) {
      Points points;
      const int count = lesser<size_t>(s, offsets_.size() - first);
      for (int i = 0; i < count; ++i) {
        points.set(i, panel, plan_.t0, offsets_[first + i]);
        double weights[kMostStages + 1];
        const double x = (offsets_[first + i] - panel.start) / panel.h();
        nodes_.interpolate(x, weights);
        combine(weights, s + 1, track_.states.data(), n_, &y_[i * n_]);
        for (int j = 0; j < s; ++j) weights[j] = weights[j + 1] * nodes_.at[j] / x;
        combine(weights, s, track_.k.data(), n_, &k_[i * n_]);
      }
      system_.evaluate(points, y_.data(), f_.data());
      // An interpolated state may lie outside f's domain. `greater` passes over the NaN.
      for (int i = 0; i < count; ++i) {
        each_pack(n_, [&](size_t c) {
          const Wide f = load(&f_[i * n_ + c]);
          const Wide defect = math::abs(f - load(&k_[i * n_ + c])) - rounding(math::abs(f));
          store(&defect_[c], greater(load(&defect_[c]), defect));
        });
      }
    }
    return norm();
  }

  // For each of the scheme's orders, the share of this panel's error that counts.
  const Vector& shares() const { return shares_; }

 private:
  Wide rounding(Wide magnitude) const { return 8 * plan_.eps * magnitude; }

  double norm() {
    stepper_.to_effect(defect_);
    return error_norm(track_, plan_.rtol, absolute_, [&](size_t c) {
      const Wide defect = plan_.tuning.defect_weight * load(&defect_[c]);
      return load(&weight_[c]) * greater(truncation_error(track_, c), defect);
    });
  }

  // The tolerance is relative to a column's peak, so it says nothing of one that has dipped far
  // below. That may grow back, so its rate must be resolved. A fall shows in the states. A rise
  // shows in K / Y, since a long step damps it.
  double in_dips() const {
    if (stepper_.can_dip.empty()) return 0;
    const Tuning& tuning = plan_.tuning;
    const int s = nodes_.s;
    Largest rate;
    double doubling = 0;
    each_pack(n_, [&](size_t c) {
      Wide halves[2] = {math::abs(load(&track_.states[c])), {}};
      for (int i = 0; i < s; ++i) {
        Wide& most = halves[nodes_.at[i] > 0.5];
        most = greater(most, math::abs(load(track_.y() + i * n_ + c)));
      }
      const Wide least = lesser(halves[0], halves[1]), floor = load(&absolute_[c]) + kTiny;
      const auto dips = (least < tuning.dip_depth * load(&track_.peak[c])) & (least > floor) &
                        (load(&stepper_.can_dip[c]) > 0);
      if (!any(dips)) return;
      // The rise that half of the nodes reach. One alone may be near a zero of Y.
      Wide rises[kMostStages];
      for (int i = 0; i < s; ++i) {
        const Wide y = load(track_.y() + i * n_ + c);
        rises[i] = select(y != 0, stepper_.scheme.h * load(&track_.k[i * n_ + c]) / y, Wide{});
        for (int j = i; j > 0; --j) {
          const Wide low = lesser(rises[j - 1], rises[j]);
          rises[j] = greater(rises[j - 1], rises[j]), rises[j - 1] = low;
        }
      }
      const Wide fall = 2 * math::log(select(dips, halves[0] / halves[1], splat(1.0)));
      rate.see(select(dips, lesser(greater(fall, rises[s / 2]), splat(100.0)), Wide{}));
      // Where a fall turns into a rise the rate is low, but the next step must not span that rise.
      doubling = tuning.target_error / (1 << s);
    });
    return greater(std::pow(rate.value() / tuning.dip_rate, s), doubling);
  }

  // An error e at a time d after a singularity is about e (d / t)^(1 - a) by the time t. So errors
  // fade below order 1, and those well before the next output count for less. Most of such an
  // error is the interpolation's, which does not last at all. Above order 1 errors grow.
  void weigh(const Panel& panel, const Singularity& singularity) {
    constexpr double kSlowDecay = 3;  // how far a singular function's last coefficient understates
    const double nearness = (panel.end - singularity.time) / singularity.output_distance;
    const double unseen = greater(plan_.tuning.unseen_weight, nearness);
    const double panels_left = (plan_.method.span - panel.start) / panel.h();
    shares_.clear(), growths_.clear();
    for (double a : stepper_.scheme.orders) {
      const double fading = nearness < 1 && a <= 1 ? unseen * std::pow(nearness, 1 - a) : 1;
      shares_.push_back(fading * (panel.onset == kSmooth ? 1 : kSlowDecay));
      growths_.push_back(a > 1 ? a * (std::pow(panels_left, a - 1) - 1) : 0);
    }
    for (int c = 0; c < system_.columns.count(); ++c) {
      const int order = track_.order_of[c];
      weight_[c] = shares_[order], growth_[c] = growths_[order];
    }
  }

  // At the panel's start or, after a jump, as K's last coefficients foretell it.
  void find_defect(const Panel& panel) {
    const int s = nodes_.s;
    each_pack(n_, [&](size_t c) {
      Wide tail[3] = {}, at_start = load(&track_.last_k[c]), most{};
      for (int j = 0; j < s; ++j) {
        const Wide k = load(&track_.k[j * n_ + c]);
        for (int i = 0; i < 3; ++i) tail[i] += nodes_.to_legendre[(s - 1 - i) * s + j] * k;
        at_start -= at_start_[j] * k;
        most = greater(most, math::abs(k));
      }
      for (Wide& coefficient : tail) coefficient = math::abs(coefficient) + kTiny;
      // The polynomial that vanishes at Radau's nodes is 2 at the start.
      Wide defect = 2 * tail[0] * lesser(tail[0] / tail[1], splat(1.0));
      if (panel.onset < kJump) defect = greater(defect, math::abs(at_start));
      // A smooth defect integrates to nothing. Only a rough one leaves an error that can grow.
      const Wide decay = greater(defect / 2, tail[0]) / greater(tail[1], tail[2]);
      const Wide rough = lesser(9 * decay * decay, splat(1.0));
      store(&defect_[c], greater(defect - 2 * rounding(most) - 2 * kTiny, Wide{}) *
                             (1 + load(&growth_[c]) * rough * rough));
    });
  }

  Stepper& stepper_;
  System& system_;
  const Plan& plan_;
  Track& track_;
  const Nodes& nodes_;
  const size_t n_;
  double at_start_[kMostStages];
  Vector defect_, absolute_, spread_, weight_, growth_;  // for each column
  Vector shares_, growths_;                              // for each order
  Vector offsets_, y_, k_, f_;
};

}  // namespace fdefast::collocation
