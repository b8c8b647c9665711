// What a kink in f does to the gradients.
#pragma once

#include "collocation/march.h"

namespace fdefast::collocation {

// A kink in f is a jump in the tangent equation, which the twin's nudge smears out. So this reads
// it off the solution: the tangent's error is the solution's, over the share of its size by which
// the state moves on the panel.
class Kinks {
 public:
  Kinks(const March& march, const Track& twin, double nudge)
      : march_(march),
        twin_(twin),
        nudge_(nudge),
        doubt_(2 * march.plan.eps + greater(kUnsettled * march.rtol(), kLeastDoubt)),
        weights_(twin.n),
        terms_(twin.n) {}

  // Relative to the tolerance. `march.defects` must have last seen the solution.
  double error(const Panel& panel) {
    if (march_.follows_singularity()) return 0;
    const Track& values = march_.track;
    const Scheme& scheme = march_.scheme;
    const double rtol = march_.rtol(), share = panel.h / scheme.method.span;
    // Below order 1, most of a panel's error fades at once.
    lasting_.clear();
    for (double a : scheme.orders) lasting_.push_back(std::pow(share, greater(0.0, 1 - a)));
    double worst = 0;
    bool is_clear = false;
    for (int first = 0; first < march_.columns.count(); first += march_.columns.width) {
      const int end = first + march_.columns.width;
      double moved = 0, rate = 0;
      for (int c = first; c < end; ++c) {
        const double last = values.states[values.s * values.n + c];
        const double size = greater(values.peak[c], std::abs(last)) + values.slack[c] / rtol;
        const double response = std::abs(twin_.last_k[c]) / nudge_;
        weights_[c] = 1 / (size + kTiny);
        terms_[c] = greater(terms_[c], greater(std::abs(values.last_k[c]), response));
        rate = greater(rate, weights_[c] * terms_[c]);
        moved = greater(moved, weights_[c] * std::abs(last - values.states[c]));
      }
      // Rounding and unfinished iterations make K rough too, however short the panel is.
      const double doubt = rate * doubt_;
      const double allowed = kSafety * rtol * (moved + share + rtol);
      for (int c = first; c < end; ++c) {
        const double kink = march_.defects.of_kink(c, doubt / weights_[c]);
        const double error = weights_[c] * lasting_[scheme.order_of[c]] * kink / allowed;
        worst = greater(worst, error);
        is_clear |= error > 1 && march_.defects.of_kink(c, kClear * doubt / weights_[c]) > 0;
      }
    }
    if (worst > 1) note_objection(panel.h, is_clear);
    return worst;
  }

 private:
  static constexpr double kSafety = 0.05, kUnsettled = 0.007, kLeastDoubt = 3e-12, kClear = 8;

  // Kinks make steps of all sizes, and stand clear of the doubt on the longer ones. Objections to
  // step after step of one size, or that are never clear, come from noise.
  void note_objection(double h, bool is_clear) {
    if (is_clear && (h < objected_h_ / 4 || h > 4 * objected_h_)) objected_h_ = h, objections_ = 0;
    // Above order 1 the growing kernel magnifies noise.
    const Vector& orders = march_.scheme.orders;
    objections_ += !is_clear && *std::max_element(orders.begin(), orders.end()) > 1 ? 3 : 1;
    if (objections_ >= 40) doubt_ *= 2, objections_ = 0;
  }

  const March& march_;
  const Track& twin_;
  const double nudge_;
  double doubt_, objected_h_ = 0;
  int objections_ = 0;
  Vector weights_, lasting_;
  Vector terms_;  // for each column, how large the terms are that f adds up
};

}  // namespace fdefast::collocation
