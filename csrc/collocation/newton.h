// A step of Newton's method on a panel's equations: change = (I - J W)^-1 change.
//
// A narrow f gets dense factors. Any other gets GMRES, which a sparse Jacobian preconditions if f
// has one. Where that is all of J, GMRES takes its products too, and evaluates no f.
#pragma once

#include "collocation/dense_jacobian.h"
#include "collocation/gmres.h"
#include "collocation/sparse_jacobian.h"

namespace fdefast::collocation {

class Newton {
 public:
  enum Goal { kTolerance, kPolish };  // as in Equations

  Newton(Iterate& iterate, Sparsity& sparsity)
      : iterate_(iterate),
        sparsity_(sparsity),
        differences_(iterate),
        dense_(iterate, differences_),
        sparse_(iterate, differences_, sparsity),
        gmres_(iterate.progress) {}

  bool may_have_entries() const { return !sparsity_.searches; }
  // Whether sparse factors are at hand, or GMRES alone has cost as much as a search for them.
  bool prefers_factors() const {
    return sparsity_.has_factors() || (may_be_sparse() && steps_ > kStepsOfSearch);
  }
  bool is_sparse() const { return kind_ == kSparse; }
  bool only_preconditions() const { return kind_ == kSparse && !sparse_.is_exact(); }
  bool knows_stiffness() const { return sparsity_.has_factors() && sparse_.is_exact(); }
  bool is_stiff() { return sparse_.is_stiff(); }

  void drop_jacobian() { has_jacobian_ = false; }
  void age_jacobian() {
    const bool is_small = iterate_.s * iterate_.columns.width <= kSmallSystem;
    if (++age_ > kLongestJacobian[is_small]) drop_jacobian();
  }
  void start_afresh() {
    drop_jacobian();
    differences_.try_other_steps();
  }

  // From sparse factors to dense ones, if f is narrow enough. Returns whether it did.
  bool turn_to_pivoting() {
    if (kind_ != kSparse || !has_dense_ || needs_pivoting_) return false;
    drop_jacobian();
    return needs_pivoting_ = true;
  }

  // The iteration has hardly gained. A Jacobian that only preconditions is not to blame.
  void see_stagnation() {
    if (has_entries(kind_)) is_doubted_ = true;
    if (kind_ != kSparse) drop_jacobian();
  }

  // Of an iteration far above rounding. There is no use in solving far more closely than that.
  void see_rate(double rate) {
    if (!has_entries(kind_)) return;
    if (rate > kStaleSparseRate && rate > 10 * reduction_ && is_old_) is_doubted_ = true;
    reduction_ = std::clamp(0.01 * rate, kFinestReduction, kCoarsestReduction);
  }

  // Returns whether the Jacobian is as good as new. An exact sparse one is tested in the
  // first iteration, and after a slow one.
  bool update_factors(const Equations& e, bool is_first) {
    // The other solver may have changed the pattern.
    if (kind_ == kSparse && sparse_.is_outdated()) drop_jacobian();
    if (sparsity_.is_filled && !std::exchange(fills_in_, true)) drop_jacobian();
    const bool tests =
        (std::exchange(is_doubted_, false) || is_first) && has_jacobian_ && has_entries(kind_);
    if (tests || !has_jacobian_) differences_.set_steps(e);
    if (tests) has_jacobian_ = sparse_.still_holds(e), age_ = 0;
    const bool fresh = !has_jacobian_;
    if (fresh) kind_ = probe(e), has_jacobian_ = true, age_ = 0;
    is_old_ = !fresh && !tests;
    kind_ == kSparse ? sparse_.update_factors() : iterate_.forget_spread();
    if (kind_ == kDense && (fresh || factored_version_ != iterate_.scheme.version)) {
      dense_.factor();
      factored_version_ = iterate_.scheme.version;
    }
    return !is_old_ || kind_ == kNone;
  }

  // Returns whether the step was found.
  bool step(const Equations& e, bool factored, Goal goal) {
    const Kind kind = factored ? kind_ : kNone;
    precondition(kind, iterate_.change.data());
    if (kind == kDense && dense_.is_exact()) return true;
    if (kind == kSparse && iterate_.spread.rounding.empty()) {
      if (!sparse_.find_spread(e)) return false;
      iterate_.set_floor(e, false);
    }
    if (has_entries(kind) && sparse_.inverts()) return true;
    const bool found =
        has_entries(kind) ? solve_with_entries(e, goal) : solve_with_differences(e, factored);
    steps_ += gmres_.steps;
    if (gmres_.steps > kMostPlainSteps) see_slow_gmres();
    return found;
  }

  void precondition(double* x) { precondition(kind_, x); }

  // As in StageSolver. Without a Jacobian, GMRES gives one guess for all columns.
  double stiffness(int column, bool factored) const {
    if (!factored || kind_ == kNone) return krylov_stiffness_;
    return greater(0.0, -(kind_ == kDense ? dense_.diagonal(column) : sparse_.diagonal(column)));
  }

 private:
  enum Kind { kNone, kDense, kSparse };
  static constexpr int kLongestJacobian[] = {30, 8};  // in solves; by whether the system is small
  // GMRES's steps: before a wide f is searched for a pattern, before factors are tried, and at
  // most.
  static constexpr int kStepsBeforeSearch = 14, kMostPlainSteps = 30, kMostSteps = 500;
  static constexpr int kStepsOfSearch = 60;  // that cost as much as one
  static constexpr double kMostBasisNumbers = 1e8;
  static constexpr double kMostFilled = 1 << 20;  // entries
  static constexpr double kTarget = 0.3;          // of GMRES's residual, in tolerances
  // By which one GMRES reduces its residual. Restarts keep its basis short.
  static constexpr double kFinestReduction = 1e-7, kCoarsestReduction = 1e-3;
  static constexpr double kStaleSparseRate = 0.01;  // a new J costs less than one more step

  bool is_narrow() const { return iterate_.columns.width <= DenseJacobian::kWidest; }

  bool may_be_sparse() const { return !is_narrow() && !sparsity_.searches; }

  bool has_entries(Kind kind) const { return kind == kSparse && sparse_.is_exact(); }

  // Of the columns that may be coupled. A narrow f that dense factors do not serve mixes its rows.
  int block() const { return is_narrow() ? iterate_.columns.count() : iterate_.columns.width; }

  Kind probe(const Equations& e) {
    if (fills_in_ && !sparsity_.is_filled) sparsity_.fill_in(iterate_.columns.count(), block());
    const bool tries_dense = is_narrow() && (kind_ != kSparse || needs_pivoting_);
    if (tries_dense) has_dense_ = dense_.probe(e);
    if (tries_dense && has_dense_ && (needs_pivoting_ || !dense_.is_wasteful())) return kDense;
    return sparse_.probe(e) ? kSparse : tries_dense && has_dense_ ? kDense : kNone;
  }

  // Turns to stronger means: pivoting, new factors, or all of J once its columns are paid for.
  void see_slow_gmres() {
    if (kind_ == kDense || turn_to_pivoting()) return;
    slow_steps_ += gmres_.steps;
    const bool can_fill = !sparsity_.is_complete && !fills_in_ &&
                          double(block()) * iterate_.columns.count() <= kMostFilled;
    if (can_fill && slow_steps_ > block()) fills_in_ = true, drop_jacobian();
    if (kind_ == kSparse && is_old_) sparsity_.drop_factors(), drop_jacobian();
  }

  int most_steps(bool factored) const {
    if (!factored) return may_be_sparse() ? kStepsBeforeSearch : kMostPlainSteps;
    const int fitting = lesser<double>(kMostSteps, kMostBasisNumbers / iterate_.change.size());
    return greater(kMostPlainSteps, fitting);
  }

  void precondition(Kind kind, double* x) {
    if (kind == kDense) dense_.solve(x);
    if (kind == kSparse) sparse_.precondition(x);
  }

  // out = x times a factor for each column.
  void scale(const Vector& x, const Vector& factors, Vector& out) const {
    for (size_t first = 0; first < x.size(); first += iterate_.n) {
      each_pack(iterate_.n,
                [&](size_t c) { store(&out[first + c], load(&x[first + c]) * load(&factors[c])); });
    }
  }

  // GMRES on K, in `units_`. product(shift, out) gives J shift.
  template <class F>
  bool solve(Kind kind, double target, double reduction, int most, F product) {
    Vector& change = iterate_.change;
    x_.resize(change.size()), shift_.resize(change.size()), weights_.resize(iterate_.n);
    for (size_t c = 0; c < iterate_.n; ++c) weights_[c] = 1 / units_[c];
    scale(change, weights_, change);
    // The preconditioned residual is the step to within a third, which is enough for a last one.
    if (has_entries(kind) && Gmres::dot(change, change) <= target * target)
      return gmres_.steps = 0, scale(change, units_, change), true;
    const bool converged = gmres_.solve(change, target, reduction, most, [&](auto& v, Vector& out) {
      scale(v, units_, x_);
      iterate_.weigh(x_.data(), nullptr, shift_.data());
      product(shift_, out);
      each_pack(out.size(), [&](size_t i) { store(&out[i], load(&x_[i]) - load(&out[i])); });
      precondition(kind, out.data());
      scale(out, weights_, out);
    });
    scale(change, units_, change);
    return converged;
  }

  // The units are the tolerance on Y as it will be after the step, which may start from zero.
  bool solve_with_entries(const Equations& e, Goal goal) {
    const Vector& gamma = sparse_.gamma();
    goal == kPolish ? iterate_.allow_polish(e) : iterate_.allow_tolerance(e);
    const double relative = goal == kPolish ? e.polish : e.relative;
    units_.resize(iterate_.n);
    each_pack(iterate_.n, [&](size_t c) {
      const Wide unit = load(&iterate_.allowed[c]) / load(&gamma[c]) +
                        relative * iterate_.magnitude(iterate_.change.data(), c);
      store(&units_[c], greater(unit, splat(1e-150)) * load(&iterate_.strictness[c]));
    });
    return solve(kSparse, kTarget, reduction_, most_steps(true),
                 [&](Vector& shift, Vector& out) { sparse_.product(shift.data(), out.data()); });
  }

  // The units are the tolerance on Y, as far as differences of f resolve it.
  bool solve_with_differences(const Equations& e, bool factored) {
    const int s = iterate_.s;
    const size_t n = iterate_.n;
    const Vector& allowed = iterate_.allowed;
    iterate_.allow_tolerance(e);
    differences_.set_steps(e);
    if (factored && kind_ == kSparse) sparse_.widen_steps();
    units_.resize(n);
    double target = kTarget;
    for (size_t c = 0; c < n; ++c) {
      const int column = lesser<int>(c, iterate_.columns.count() - 1);
      const double gain = std::abs(iterate_.scheme.weights.at(s - 1, greater(0, s - 2), column));
      const double unit = greater(allowed[c], 1e-3 * e.relative * differences_.row_sizes[c]);
      target = lesser(target, kTarget * allowed[c] / unit);
      units_[c] = greater(unit, 1e-150) * iterate_.strictness[c] / gain;
    }
    auto product = [&](Vector& shift, Vector& out) {
      double length = kTiny, moved = kTiny, response = 0;
      for (size_t first = 0; first < shift.size(); first += n) {
        for (size_t c = 0; c < n; ++c)
          length = greater(length, std::abs(shift[first + c]) / differences_.steps[c]);
      }
      for (double& entry : shift) entry /= length;
      differences_.product(e, shift.data(), out.data());
      for (size_t first = 0; first < shift.size(); first += n) {
        for (size_t c = 0, i = first; c < n; ++c, ++i) {
          moved += std::pow(shift[i] * weights_[c], 2);
          response -= out[i] * weights_[c] * shift[i] * weights_[c];
          out[i] *= length;
        }
      }
      krylov_stiffness_ = greater(0.0, response / moved);
    };
    const double reduction = iterate_.settings.is_single() ? 1e-3 : 1e-6;
    return solve(factored ? kind_ : kNone, target, reduction, most_steps(factored), product);
  }

  Iterate& iterate_;
  Sparsity& sparsity_;
  Differences differences_;
  DenseJacobian dense_;
  SparseJacobian sparse_;
  Gmres gmres_;
  Kind kind_ = kNone;  // of the Jacobian
  bool has_jacobian_ = false, is_doubted_ = false;
  bool has_dense_ = false;  // that would be of use too
  bool needs_pivoting_ = false, fills_in_ = false;
  int64_t steps_ = 0, slow_steps_ = 0;  // of GMRES
  bool is_old_ = false;                 // from before this iteration
  int age_ = 0;                         // in solves
  int64_t factored_version_ = -1;
  double reduction_ = kFinestReduction, krylov_stiffness_ = 0;
  Vector units_, weights_, x_, shift_;
};

}  // namespace fdefast::collocation
