// Solves one panel's equations, K = f(known + W K), with the cheapest iteration that converges.
//
// The adjoint's equations have the same form, with the transposes of W and of f's Jacobian.
#pragma once

#include <functional>

#include "collocation/gmres.h"
#include "collocation/jacobian.h"

namespace fdefast::collocation {

struct Equations {
  std::function<void(const double* y, double* out)> f;
  const double *known, *origin;  // a stage array; and for each column, a state near the solution
  double *k, *y;                 // stage arrays. `k` holds a guess
  // Each column of y may be off by relative * max(peak, |y|) + absolute.
  const double *peak, *absolute;
  double relative;
  const double* size;  // for each column: of the states to which y is added before f sees them
};

class StageSolver {
 public:
  struct Habits {
    double eps;       // of f's arithmetic
    double patience;  // the slowest contraction that is cheaper than Newton's method
    bool rows_may_mix, adjoint;
    bool persists;  // there is no shorter step to fall back on
  };

  StageSolver(const Scheme& scheme, Columns columns, Habits habits)
      : point(scheme.s * columns.stride()),
        value(point.size()),
        scheme_(scheme),
        columns_(columns),
        habits_(habits),
        s_(scheme.s),
        n_(columns.stride()),
        small_(s_ * columns.width <= 64),
        jacobian_(columns, s_),
        change_(point.size()),
        allowed_(n_) {}

  Vector point, value;      // the last evaluation of f, which is as good as converged
  bool saw_finite = false;  // whether f was finite at the last solve's first guess

  bool solve(const Equations& equations) {
    saw_finite = false;
    if (level_ == kFixedPoint || (retries_ && --until_retry_ <= 0)) {
      scheme_.weights.apply(equations.k, equations.known, equations.y, habits_.adjoint);
      if (iterate(equations, kFixedPoint)) return level_ = kFixedPoint, true;
      level_ = greater(level_, small_ ? kFactored : kKrylov);
      until_retry_ = retries_ = 2 * greater(retries_, 2);
    }
    for (;; level_ = kFactored) {
      start_from_origin(equations);
      if (iterate(equations, level_)) return true;
      if (level_ == kFactored || !saw_finite) break;
    }
    has_jacobian_ = false;
    return false;
  }

  // Replaces a defect in K by the change that it makes, which stiffness damps.
  void damp(double* defect) {
    if (level_ == kFactored && has_factors_) jacobian_.solve(defect);
  }

 private:
  enum Level { kFixedPoint, kKrylov, kFactored };

  // A guess at K can be far off in Y where f is stiff.
  void start_from_origin(const Equations& e) {
    for (int i = 0; i < s_; ++i) {
      for (size_t c = 0; c < n_; ++c) {
        e.k[i * n_ + c] = (e.y[i * n_ + c] = e.origin[c]) - e.known[i * n_ + c];
      }
    }
    scheme_.inverse.apply(e.k, nullptr, e.k, habits_.adjoint);
    scheme_.weights.apply(e.k, e.known, e.y, habits_.adjoint);
  }

  bool iterate(const Equations& e, Level level) {
    const int most = level == kFixedPoint || habits_.persists ? 60 : 12;
    double before = kInfinity;
    bool fresh = false;
    for (int iteration = 0, setbacks = 0; iteration < most; ++iteration) {
      std::copy_n(e.y, point.size(), point.data());
      e.f(point.data(), value.data());
      Largest finite;
      each_pack(point.size(), [&](size_t i) {
        store(&change_[i], load(&value[i]) - load(e.k + i));
        finite.see(load(&value[i]));
      });
      if (finite.value() == kInfinity) return false;
      saw_finite = true;
      if (level == kFactored) fresh = update_factors(e);
      if (level != kFixedPoint && !newton_step(e, level)) {
        if (level == kKrylov || fresh) return false;
        has_jacobian_ = false;
        continue;
      }
      each_pack(point.size(), [&](size_t i) { store(e.k + i, load(e.k + i) + load(&change_[i])); });
      scheme_.weights.apply(e.k, e.known, e.y, habits_.adjoint);
      scheme_.weights.apply(change_.data(), nullptr, change_.data(), habits_.adjoint);
      set_allowed(e);
      const double norm = size_of_change(), rate = norm / before;
      if (norm == kInfinity) return false;
      // An old Jacobian can make a step short that is far from the solution.
      const bool trusted = level != kFactored || fresh || iteration > 0 || norm == 0;
      if (trusted && norm <= 0.3) return true;
      if (iteration > 0 && norm * rate <= 0.5 * (1 - rate)) return true;
      if (level == kFixedPoint) {
        // Volterra's iteration gathers speed, and a column that was zero settles one round late.
        if (rate > (iteration < 3 ? 1.5 : 1) * (small_ ? habits_.patience : 0.6)) {
          if (norm <= 5) return true;
          if (rate > 1.2 || ++setbacks > 1) return false;
        }
      } else if (rate > 0.25) {
        if (rate > 0.5 && (fresh || level == kKrylov) && is_noise(e)) return true;
        if (rate > 0.9 && ++setbacks > 3 && !habits_.persists) return false;
        has_jacobian_ = false;
      }
      before = norm;
    }
    return false;
  }

  Wide magnitude(const Equations& e, size_t c) const {
    Wide most = load(e.peak + c);
    for (int i = 0; i < s_; ++i) most = greater(most, math::abs(load(e.y + i * n_ + c)));
    return most;
  }

  void set_allowed(const Equations& e) {
    each_pack(n_, [&](size_t c) {
      store(&allowed_[c], e.relative * magnitude(e, c) + load(e.absolute + c) + kTiny);
    });
  }

  double size_of_change() const {
    Largest norm;
    each_pack(n_, [&](size_t c) {
      const Wide weight = 1 / load(&allowed_[c]);
      for (int i = 0; i < s_; ++i) norm.see(math::abs(load(&change_[i * n_ + c])) * weight);
    });
    return norm.value();
  }

  // For each column, the size of the states that f sees; and the largest of its row.
  void measure(const Equations& e, Vector& sizes, Vector& row_sizes) const {
    sizes.resize(n_);
    row_sizes.assign(n_, 0);
    each_pack(n_, [&](size_t c) { store(&sizes[c], greater(magnitude(e, c), load(e.size + c))); });
    for (int first = 0; first < columns_.count(); first += columns_.width) {
      const double* row = &sizes[first];
      std::fill_n(&row_sizes[first], columns_.width, *std::max_element(row, row + columns_.width));
    }
  }

  // Whether what keeps Newton's method from converging is the rounding in f.
  bool is_noise(const Equations& e) {
    Vector sizes, row_sizes;
    measure(e, sizes, row_sizes);
    for (size_t c = 0; c < n_; ++c)
      allowed_[c] = 30 * allowed_[c] + 30 * habits_.eps * row_sizes[c];
    return size_of_change() <= 1;
  }

  // Steps for finite differences. The adjoint's f is linear, so any will do.
  void set_steps(const Equations& e) {
    Vector row_sizes;
    measure(e, steps_, row_sizes);
    const double share = habits_.adjoint ? 1 : habits_.eps > 1e-10 ? 3e-3 : 1e-7;
    for (size_t c = 0; c < n_; ++c) {
      const double fallback = row_sizes[c] > 1e-200 ? row_sizes[c] : 1;
      steps_[c] = share * (steps_[c] > habits_.eps * fallback ? steps_[c] : 1e-2 * fallback);
    }
  }

  void difference(const Equations& e, const double* shift, double* out) {
    shifted_.resize(point.size());
    for (size_t i = 0; i < point.size(); ++i) shifted_[i] = point[i] + shift[i];
    e.f(shifted_.data(), out);
    for (size_t i = 0; i < point.size(); ++i) out[i] -= value[i];
  }

  bool is_exact() const {
    return columns_.width <= BandedJacobian::kColours &&
           (columns_.rows == 1 || !habits_.rows_may_mix);
  }

  // Returns whether the Jacobian is new.
  bool update_factors(const Equations& e) {
    const bool fresh = !has_jacobian_;
    if (fresh) {
      auto probe = [&](const double* shift, double* out) { difference(e, shift, out); };
      set_steps(e);
      jacobian_.probe(steps_, probe);
      has_factors_ = is_exact() || jacobian_.is_useful(probe);
      has_jacobian_ = true;
    }
    if (has_factors_ && (fresh || factored_version_ != scheme_.version)) {
      jacobian_.factor(scheme_.weights, habits_.adjoint);
      factored_version_ = scheme_.version;
    }
    return fresh;
  }

  // change = (I - J W)^-1 change
  bool newton_step(const Equations& e, Level level) {
    const bool preconditions = level == kFactored && has_factors_;
    if (preconditions) jacobian_.solve(change_.data());
    if (preconditions && is_exact()) return true;

    // GMRES works on K in units of the tolerance on Y.
    set_allowed(e);
    set_steps(e);
    const size_t size = point.size();
    Vector units(size), x(size), shift(size);
    for (size_t c = 0; c < n_; ++c) {
      const int column = lesser<int>(c, columns_.count() - 1);
      const double gain = std::abs(scheme_.weights.at(s_ - 1, greater(0, s_ - 2), column));
      const double unit = greater(allowed_[c], 1e-6 * e.relative * steps_[c]) / gain;
      for (int i = 0; i < s_; ++i) units[i * n_ + c] = unit;
    }
    for (size_t i = 0; i < size; ++i) change_[i] /= units[i];
    const int most = level == kKrylov ? 30 : greater(30, int(lesser<size_t>(500, 1e8 / size)));
    const double reduction = habits_.eps > 1e-10 ? 1e-3 : 1e-6;
    const bool converged = gmres(change_, 0.3, reduction, most, [&](const Vector& v, Vector& out) {
      for (size_t i = 0; i < size; ++i) x[i] = v[i] * units[i];
      scheme_.weights.apply(x.data(), nullptr, shift.data(), habits_.adjoint);
      double length = kTiny;
      for (size_t first = 0; first < size; first += n_) {
        for (size_t c = 0; c < n_; ++c)
          length = greater(length, std::abs(shift[first + c]) / steps_[c]);
      }
      for (double& entry : shift) entry /= length;
      difference(e, shift.data(), out.data());
      for (size_t i = 0; i < size; ++i) out[i] = x[i] - out[i] * length;
      if (preconditions) jacobian_.solve(out.data());
      for (size_t i = 0; i < size; ++i) out[i] /= units[i];
    });
    for (size_t i = 0; i < size; ++i) change_[i] *= units[i];
    return converged;
  }

  const Scheme& scheme_;
  const Columns columns_;
  const Habits habits_;
  const int s_;
  const size_t n_;
  const bool small_;  // factors cost less than Krylov steps
  Level level_ = kFixedPoint;
  int retries_ = 0, until_retry_ = 0;  // of the fixed point, at ever longer intervals
  BandedJacobian jacobian_;
  bool has_jacobian_ = false, has_factors_ = false;
  int64_t factored_version_ = -1;
  Vector change_, allowed_, steps_, shifted_;
};

}  // namespace fdefast::collocation
