// Solves one panel's equations, K = f(known + W K), with the cheapest iteration that converges.
#pragma once

#include <numeric>

#include "collocation/newton.h"

namespace fdefast::collocation {

class StageSolver {
 public:
  bool saw_finite = false;  // whether f was finite at the last solve's first guess

  StageSolver(const Scheme& scheme, Columns columns, IterationSettings settings, Sparsity& sparsity)
      : iterate_(scheme, columns, settings),
        newton_(iterate_, sparsity),
        scheme_(scheme),
        s_(scheme.s),
        n_(columns.stride()),
        small_(s_ * columns.width <= kSmallSystem),
        persists_(settings.persists) {}

  // Its evaluation of f is as good as converged.
  const Iterate& last() const { return iterate_; }

  bool solve(const Equations& equations) {
    saw_finite = false;
    const Level before = level_;
    iterate_.forget_spread();
    if (tries_fixed_point()) {
      iterate_.weigh(equations.k, equations.known, equations.y);
      if (converges(equations, kFixedPoint)) return level_ = kFixedPoint, true;
      level_ = greater(level_, small_ ? kFactored : kKrylov);
      until_retry_ = retries_ = 2 * std::clamp(retries_, 2, 1 << 24);
    }
    if (newton_.prefers_factors()) level_ = kFactored;
    set_strictness();
    for (;; level_ = kFactored) {
      if (equations.close_guess) {
        std::copy_n(equations.close_guess, s_ * n_, equations.k);
        iterate_.weigh(equations.k, equations.known, equations.y);
      } else {
        start_from_origin(equations);
      }
      if (converges(equations, level_)) return true;
      if (!saw_finite || (level_ == kFactored && !(persists_ && newton_.turn_to_pivoting()))) break;
    }
    newton_.start_afresh();
    level_ = before;  // the step was too long for any iteration, which says nothing of stiffness
    return false;
  }

  // For equations that must be answered, though they may have no solution, as where f jumps with y.
  // Failing one, leaves the best iterate. Returns whether there was any.
  bool solve_or_approach(const Equations& equations) {
    const bool persists = std::exchange(persists_, true);
    least_norm_ = kInfinity, keeps_best_ = true;
    const bool converged = solve(equations);
    persists_ = persists, keeps_best_ = false;
    if (converged || least_norm_ == kInfinity) return converged;
    restore_best(equations);
    return iterate_.find_residual(equations);
  }

  // Turns a change in f into about that in Y, if the last solve used a sparse Jacobian.
  void to_sparse_effect(Vector& change) {
    newton_.precondition(change.data());
    iterate_.weigh(change.data(), nullptr, change.data());
  }

  // How fast a column returns to rest by itself; 0 unless f is stiff.
  double stiffness(int column) const {
    return level_ == kFixedPoint ? 0 : newton_.stiffness(column, level_ == kFactored);
  }

 private:
  enum Level { kFixedPoint, kKrylov, kFactored };
  static constexpr int kMostIterations = 60, kMostNewtonIterations = 12;
  static constexpr int kMostWakings = 3;   // restarts for columns that cease to rest
  static constexpr int kMostSetbacks = 3;  // iterations that gain next to nothing
  // The slowest contraction of the fixed point that is still cheaper than Newton's method.
  static constexpr double kBeatsKrylov = 0.6, kBeatsLu = 0.35, kBeatsPreferredLu = 0.15;
  static constexpr double kStaleRate = 0.25;  // of Newton's method, above which J is renewed
  // Changes, in tolerances, that end an iteration at once, and that end a stagnant one.
  static constexpr double kConverged = 0.3, kNearlyConverged = 5, kRoundingNoise = 30;

  bool tries_fixed_point() {
    if (newton_.knows_stiffness()) return !newton_.is_stiff();
    return level_ == kFixedPoint || (retries_ && --until_retry_ <= 0);
  }

  // Above order 1, an error in K does far more later than within a short panel.
  double strictness(double order) const {
    return order > 1 ? std::pow(scheme_.h / scheme_.method.span, order - 1) : 1;
  }

  // The fixed point leaves K a value of f, but Newton's method can leave anything that Y hides.
  void set_strictness() {
    iterate_.strictness.assign(n_, 1);
    for (int c = 0; c < iterate_.columns.count(); ++c)
      iterate_.strictness[c] = strictness(scheme_.orders[scheme_.order_of[c]]);
  }

  // A guess at K can be far off in Y where f is stiff.
  void start_from_origin(const Equations& e) {
    for (int i = 0; i < s_; ++i) {
      for (size_t c = 0; c < n_; ++c) {
        e.k[i * n_ + c] = iterate_.strictness[c] < 1 ? 0 : e.origin[c] - e.known[i * n_ + c];
      }
    }
    scheme_.inverse.apply(e.k, nullptr, e.k, iterate_.settings.adjoint);
    iterate_.weigh(e.k, e.known, e.y);
  }

  bool converges(const Equations& e, Level level) {
    const bool newton = level != kFixedPoint;
    const int most = newton && !persists_ ? kMostNewtonIterations : kMostIterations;
    // The fixed point's K is one round behind its Y.
    const double share = newton ? 1 : strictness(scheme_.highest_order());
    const double slowest = !small_                            ? kBeatsKrylov
                           : iterate_.settings.prefers_newton ? kBeatsPreferredLu
                                                              : kBeatsLu;
    double before = kInfinity;
    bool fresh = false, renewed = false;
    if (level == kFactored) newton_.age_jacobian();
    resting_.resize(newton ? iterate_.columns.count() : 0);
    std::iota(resting_.begin(), resting_.end(), 0);
    for (int iteration = 0, setbacks = 0, wakings = 0; iteration < most; ++iteration) {
      if (!iterate_.find_residual(e)) return false;
      saw_finite = true;
      if (drop_moving(e) && iteration > 0) {
        // A front that runs through a field would wake one column an iteration.
        if (++wakings == kMostWakings) resting_.clear();
        iteration = 0, before = kInfinity;
      }
      if (level == kFactored) renewed |= fresh = newton_.update_factors(e, iteration == 0);
      if (newton && !newton_.step(e, level == kFactored, Newton::kTolerance)) {
        if (level == kKrylov || fresh) return false;
        newton_.drop_jacobian();
        continue;
      }
      correct(e);
      if (iteration == 0) iterate_.set_floor(e, true);
      iterate_.allow_tolerance(e);
      for (size_t c = 0; newton && c < n_; ++c) iterate_.allowed[c] *= iterate_.strictness[c];
      const double norm = iterate_.size_of_change(), rate = norm / before;
      if (norm == kInfinity) return false;
      // Hairer and Wanner's test, IV.8: the changes to come sum to norm * rate / (1 - rate). The
      // first rate is too low, and with an old Jacobian so are the first two changes.
      const bool trusted = level != kFactored || renewed || newton_.is_sparse() || iteration > 1;
      const double coming = iteration == 0 ? 1 : iteration == 1 ? 4 * rate : rate;
      if (norm <= (trusted ? kConverged : 1e-4) ||
          (trusted && norm * coming <= 0.5 * (1 - coming) * share)) {
        return polish(e, level, coming), true;
      }
      if (level == kFactored && iteration > 0 && norm > kRoundingNoise) newton_.see_rate(rate);
      if (keeps_best_ && norm < least_norm_) least_norm_ = norm, best_.assign(e.k, e.k + s_ * n_);
      if (!newton) {
        // Volterra's iteration gathers speed, and a column that was zero settles one round late.
        if (rate > (iteration < 3 ? 1.5 : 1) * slowest) {
          if (norm <= kNearlyConverged) return polish(e, level, 1), true;
          if (rate > 1.2 || ++setbacks > 1) return false;
        }
      } else if (rate > kStaleRate) {
        // Differences of f cannot resolve the nodes of a field, as its entries can.
        if (level == kKrylov && newton_.may_have_entries() && norm > kRoundingNoise) return false;
        const bool is_current = fresh || level == kKrylov || newton_.only_preconditions();
        if (rate > 0.5 && is_current && is_noise(e)) return true;
        if (rate > 0.9 && ++setbacks > kMostSetbacks && !persists_) return false;
        newton_.see_stagnation();
      }
      before = norm;
    }
    return false;
  }

  // Goes on from a converged solution while that still gains towards Equations::polish.
  void polish(const Equations& e, Level level, double rate) {
    double before = kInfinity, least = kInfinity;
    for (int iteration = 0, setbacks = 0; e.polish > 0; ++iteration) {
      iterate_.allow_polish(e);
      const double norm = iterate_.size_of_change();
      if (iteration > 0) rate = norm / before;
      if (norm * lesser(rate, 1.0) <= 1) return;
      // The fixed point's changes may grow for a few rounds before they fall.
      if (iteration == 0 || norm < least) {
        least = norm, best_.assign(e.k, e.k + s_ * n_);
      } else {
        const bool is_rounding = norm * e.polish <= kRoundingNoise * iterate_.settings.eps;
        setbacks += level == kFixedPoint && !is_rounding ? 1 : kMostSetbacks;
      }
      if (setbacks >= kMostSetbacks || iteration == kMostIterations || !iterate_.find_residual(e) ||
          (level != kFixedPoint && !newton_.step(e, level == kFactored, Newton::kPolish))) {
        return restore_best(e);
      }
      correct(e);
      before = norm;
    }
  }

  void restore_best(const Equations& e) {
    std::copy(best_.begin(), best_.end(), e.k);
    iterate_.weigh(e.k, e.known, e.y);
  }

  // Adds the change to K, and turns it into that of Y.
  void correct(const Equations& e) {
    scheme_.progress.poll_after(s_ * n_);
    for (int c : resting_) {
      for (int i = 0; i < s_; ++i) iterate_.change[i * n_ + c] = 0;
    }
    each_pack(s_ * n_,
              [&](size_t i) { store(e.k + i, load(e.k + i) + load(&iterate_.change[i])); });
    iterate_.weigh(e.k, e.known, e.y);
    iterate_.weigh(iterate_.change.data(), nullptr, iterate_.change.data());
  }

  // Newton's method holds a column still while its K and f are exactly zero, as those of an extinct
  // species are. Pivoting or an old Jacobian would leak into it, and the leak could grow, or have
  // to be resolved to its own tiny size. Returns whether a column has ceased to rest.
  bool drop_moving(const Equations& e) {
    const size_t count = resting_.size();
    auto moves = [&](int c) {
      for (size_t i = c; i < s_ * n_; i += n_) {
        if (iterate_.value[i] != 0 || e.k[i] != 0) return true;
      }
      return false;
    };
    resting_.erase(std::remove_if(resting_.begin(), resting_.end(), moves), resting_.end());
    return resting_.size() < count;
  }

  // Whether what keeps Newton's method from converging is the rounding in f.
  bool is_noise(const Equations& e) {
    Vector sizes, row_sizes;
    iterate_.measure(e, sizes, row_sizes);
    iterate_.allow_tolerance(e);
    for (size_t c = 0; c < n_; ++c)
      iterate_.allowed[c] =
          kRoundingNoise * (iterate_.allowed[c] + iterate_.settings.eps * row_sizes[c]);
    for (size_t c = 0; c < iterate_.spread.rounding.size(); ++c)
      iterate_.allowed[c] += iterate_.spread.rounding[c];
    return iterate_.size_of_change() <= 1;
  }

  Iterate iterate_;
  Newton newton_;
  const Scheme& scheme_;
  const int s_;
  const size_t n_;
  const bool small_;  // factors cost less than Krylov steps
  bool persists_;
  Level level_ = kFixedPoint;
  int retries_ = 0, until_retry_ = 0;  // of the fixed point, at ever longer intervals
  bool keeps_best_ = false;
  double least_norm_ = kInfinity;
  Vector best_;
  std::vector<int> resting_;  // columns
};

}  // namespace fdefast::collocation
