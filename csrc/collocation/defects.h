// What roughness and rounding in f's values do to the states on a panel.
#pragma once

#include "collocation/stage_solver.h"
#include "collocation/track.h"

namespace fdefast::collocation {

class Defects {
 public:
  Defects(const Scheme& scheme, const StageSolver& solver, Columns columns, double eps)
      : noise(columns.stride()),
        scheme_(scheme),
        solver_(solver),
        columns_(columns),
        eps_(eps),
        s_(scheme.s),
        n_(columns.stride()),
        effect_(n_),
        missed_(n_),
        roughness_(n_),
        reach_(n_) {}

  Vector noise;  // for each column, the error that no step can get below

  // For each column, the error from K's not being a polynomial. Where f is smooth, the states' own
  // coefficients show that too. But a kink or a jump leaves an error in the integral of f, which
  // lasts; and a jump before the first node shows only against the last panel's K, if f
  // `continues`.
  const double* of_roughness(const Track& own, const Panel& panel, bool continues) {
    const double* to_legendre = scheme_.method.nodes.to_legendre;
    double at_start[kMostStages] = {};
    for (int k = 0; k < s_ * s_; ++k)
      at_start[k % s_] += k / s_ % 2 ? -to_legendre[k] : to_legendre[k];
    set_reach(panel);
    each_pack(n_, [&](size_t c) {
      Wide tail[3] = {}, mismatch = load(&own.last_k[c]), most{};
      for (int j = 0; j < s_; ++j) {
        const Wide k = load(&own.k[j * n_ + c]);
        for (int i = 0; i < 3; ++i) tail[i] += to_legendre[(s_ - 1 - i) * s_ + j] * k;
        mismatch -= at_start[j] * k;
        most = greater(most, math::abs(k));
      }
      for (Wide& coefficient : tail) coefficient = math::abs(coefficient) + kTiny;
      // The first coefficient that the nodes miss, from the mismatch and from the trend.
      Wide missed = tail[0] * lesser(tail[0] / tail[1], splat(1.0));
      if (continues) missed = greater(missed, 0.5 * math::abs(mismatch));
      Wide roughness = lesser(3 * greater(missed, tail[0]) / greater(tail[1], tail[2]), splat(1.0));
      store(&missed_[c], missed);
      store(&roughness_[c], roughness);
      roughness *= roughness;
      const Wide defect = greater(missed - 8 * eps_ * most - kTiny, Wide{});
      const Wide lasting = 1 + load(&reach_[c]) * roughness * roughness;
      store(&effect_[c], defect * lasting);
    });
    return effect();
  }

  // The part of the last `of_roughness` that looks like a kink, where K is known to within `doubt`.
  double of_kink(int column, double doubt) const {
    if (missed_[column] <= doubt) return 0;
    return effect_[column] * (1 - doubt / missed_[column]) * roughness_[column];
  }

  // Measures `noise`, by evaluating f a few roundings from where the solver last did. It matters
  // for a component that is little but the difference of larger ones, as at a node of a wave.
  template <class F>
  void measure_noise(const Track& own, double rtol, F f) {
    Vector cap(n_);
    bool matters = false;
    for (int first = 0; first < columns_.count(); first += columns_.width) {
      const double* peaks = &own.peak[first];
      const double most = *std::max_element(peaks, peaks + columns_.width);
      for (int i = 0; i < columns_.width; ++i) {
        const bool is_faint = peaks[i] < most * lesser(0.03, 4 * eps_ / rtol);
        cap[first + i] = is_faint ? 16 * eps_ * most : 0;
        matters |= is_faint;
      }
    }
    if (!matters) return;
    Vector moved = solver_.point;
    for (double& y : moved) y *= 1 + 4 * eps_ * next_random(random_);
    Vector value(moved.size());
    f(moved.data(), value.data());
    each_pack(n_, [&](size_t c) {
      Wide most{};
      for (size_t i = c; i < value.size(); i += n_)
        most = greater(most, math::abs(load(&value[i]) - load(&solver_.value[i])));
      store(&effect_[c], most);
    });
    const double* effects = effect();
    for (size_t c = 0; c < n_; ++c) {
      noise[c] = greater(noise[c], lesser(cap[c], 30 * effects[c]));
    }
  }

  // How many roundings of its value a column's noise may be. In a stiff field, rounding in f is
  // large, and the smooth part of it is hardly damped.
  double roundings(int column) const {
    const double stiffness = solver_.stiffness(column), width = columns_.width;
    if (stiffness == 0) return 12;
    return 12 + 2 * lesser(std::pow(stiffness * gain_of(column), 0.75), width * width);
  }

 private:
  double gain_of(int column) const {
    double gain = 0;
    for (int j = 0; j < s_; ++j) gain += scheme_.weights.at(s_ - 1, j, column);
    return gain;
  }

  // Above order 1 the kernel grows, and so does an error in the integral of f.
  void set_reach(const Panel& panel) {
    const double panels_left = (scheme_.method.span - panel.start) / panel.h;
    by_order_.clear();
    for (double a : scheme_.orders)
      by_order_.push_back(a > 1 ? a * (std::pow(panels_left, a - 1) - 1) : 0);
    for (int c = 0; c < columns_.count(); ++c) reach_[c] = by_order_[scheme_.order_of[c]];
  }

  // Turns `effect_` from a change in K over the panel into the change in Y, which stiffness damps.
  const double* effect() {
    const int count = columns_.count();
    double gain = 0;
    for (int c = 0; c < count; ++c) {
      if (c == 0 || scheme_.orders.size() > 1) gain = gain_of(c);
      const double stiffness = solver_.stiffness(c);
      effect_[c] *= stiffness > 0 ? gain / (1 + gain * stiffness) : gain;
    }
    return effect_.data();
  }

  const Scheme& scheme_;
  const StageSolver& solver_;
  const Columns columns_;
  const double eps_;
  const int s_;
  const size_t n_;
  Vector effect_, missed_, roughness_, reach_, by_order_;
  uint32_t random_ = 1;
};

}  // namespace fdefast::collocation
