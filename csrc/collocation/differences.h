// Products with f's Jacobian at an iterate: finite differences, or a linear f itself.
#pragma once

#include "collocation/equations.h"

namespace fdefast::collocation {

class Differences {
 public:
  Vector steps;      // for each column, a shift over which f is as good as linear
  Vector row_sizes;  // as in Iterate::measure

  explicit Differences(const Iterate& iterate) : iterate_(iterate), settings_(iterate.settings) {}

  // Of a column's size.
  double step_share() const {
    return settings_.is_single() ? greater(3e-3, 10 * settings_.eps) : 1e-7;
  }

  void set_steps(const Equations& e) {
    iterate_.measure(e, steps, row_sizes);
    if (settings_.linear) return std::fill(steps.begin(), steps.end(), 1);
    const bool single = settings_.is_single();
    const double share = step_share();
    // A column that has been all but zero may be lost in the rounding of the others.
    const double blank = single ? 1e-6 : 1e-13, least = single ? 1e-2 : 1e-4;
    for (size_t c = 0; c < iterate_.n; ++c) {
      const double row = row_sizes[c] > 1e-200 ? row_sizes[c] : 1;
      steps[c] = share * greater(steps[c], e.size[c] <= blank * row ? least * row : 0);
    }
    each_pack(by_peaks_ ? 0 : iterate_.n, [&](size_t c) {
      const Wide current = share * iterate_.magnitude(e.y, c);
      store(&steps[c], greater(current, settings_.eps * load(&steps[c])));
    });
  }

  // A column's peak makes the differences exact, unless f bends within a share of it, as it does
  // where a saturating rate has run dry. So after each failure the other size is tried.
  void try_other_steps() { by_peaks_ = !by_peaks_; }

  // out = J shift, for stage arrays.
  void product(const Equations& e, const double* shift, double* out) {
    const size_t size = iterate_.point.size();
    between(e, iterate_.point, iterate_.value, shift, 1, out);
    // Across a jump the slope would be so large that any iterate passed for converged.
    if (settings_.may_jump) {
      behind_.resize(size);
      between(e, iterate_.point, iterate_.value, shift, -1, behind_.data());
      for (size_t i = 0; i < size; ++i) {
        if (std::abs(behind_[i]) < std::abs(out[i])) out[i] = behind_[i];
      }
    }
    drop_infinite(out);
  }

  // out = sign (f(point + sign shift) - value)
  void between(const Equations& e, const Vector& point, const Vector& value, const double* shift,
               double sign, double* out) {
    if (settings_.linear) return iterate_.evaluate(e, shift, out);
    shifted_.resize(point.size());
    each_pack(point.size(),
              [&](size_t i) { store(&shifted_[i], load(&point[i]) + sign * load(shift + i)); });
    iterate_.evaluate(e, shifted_.data(), out);
    each_pack(point.size(),
              [&](size_t i) { store(out + i, sign * (load(out + i) - load(&value[i]))); });
  }

  // A shift may leave f's domain.
  void drop_infinite(double* x) const {
    each_pack(iterate_.point.size(), [&](size_t i) {
      store(x + i, select(math::abs(load(x + i)) < kInfinity, load(x + i), Wide{}));
    });
  }

  // A rough disturbance: up to a step in each column, at random.
  const Vector& random_shift() {
    rough_.resize(iterate_.point.size());
    uint32_t random = 1;
    for (size_t first = 0; first < rough_.size(); first += iterate_.n) {
      for (int c = 0; c < iterate_.columns.count(); ++c)
        rough_[first + c] = steps[c] * next_random(random);
    }
    return rough_;
  }

  // Whether an approximate Jacobian explains enough of the response to that to precondition.
  bool is_mostly_explained(const Vector& response, const Vector& explained) const {
    size_t wrong = 0;
    for (size_t k = 0; k < response.size(); ++k)
      wrong += std::abs(response[k] - explained[k]) > 0.3 * std::abs(response[k]);
    return wrong < 0.4 * iterate_.s * iterate_.columns.count();
  }

 private:
  const Iterate& iterate_;
  const IterationSettings& settings_;
  bool by_peaks_ = true;
  Vector shifted_, behind_, rough_;
};

}  // namespace fdefast::collocation
