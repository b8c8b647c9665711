// Solves one panel's equations, K = f(known + W K), with the cheapest iteration that converges.
//
// The adjoint's equations have the same form, with the transposes of W and of f's Jacobian.
#pragma once

#include <numeric>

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
  double polish;       // if not 0, a second goal: this share of |y| itself, as far as rounding lets
  const double* size;  // for each column: of the numbers to which f adds y
  const double* close_guess = nullptr;  // at K, if there is one that holds where f is stiff too
};

class StageSolver {
 public:
  struct Settings {
    double eps;  // of f's arithmetic
    bool prefers_newton, rows_may_mix, adjoint;
    bool persists;  // there is no shorter step to fall back on
    bool may_jump;  // f, with y
    bool linear = adjoint;
  };

  StageSolver(const Scheme& scheme, Columns columns, Settings settings)
      : point(scheme.s * columns.stride()),
        value(point.size()),
        scheme_(scheme),
        columns_(columns),
        settings_(settings),
        s_(scheme.s),
        n_(columns.stride()),
        small_(s_ * columns.width <= kSmallSystem),
        jacobian_(columns, s_),
        change_(point.size()),
        allowed_(n_) {}

  Vector point, value;      // the last evaluation of f, which is as good as converged
  bool saw_finite = false;  // whether f was finite at the last solve's first guess

  bool solve(const Equations& equations) {
    saw_finite = false;
    const Level before = level_;
    if (level_ == kFixedPoint || (retries_ && --until_retry_ <= 0)) {
      scheme_.weights.apply(equations.k, equations.known, equations.y, settings_.adjoint);
      if (iterate(equations, kFixedPoint)) return level_ = kFixedPoint, true;
      level_ = greater(level_, small_ ? kFactored : kKrylov);
      until_retry_ = retries_ = 2 * std::clamp(retries_, 2, 1 << 24);
    }
    set_strictness();
    for (;; level_ = kFactored) {
      if (equations.close_guess) {
        std::copy_n(equations.close_guess, point.size(), equations.k);
        scheme_.weights.apply(equations.k, equations.known, equations.y, settings_.adjoint);
      } else {
        start_from_origin(equations);
      }
      if (iterate(equations, level_)) return true;
      if (level_ == kFactored || !saw_finite) break;
    }
    has_jacobian_ = false, steps_by_peaks_ = !steps_by_peaks_;
    level_ = before;  // the step was too long for any iteration, which says nothing of stiffness
    return false;
  }

  // For equations that must be answered, though they may have no solution, as where f jumps with y.
  // Failing one, leaves the best iterate. Returns whether there was any.
  bool solve_or_approach(const Equations& equations) {
    const bool persists = std::exchange(settings_.persists, true);
    least_norm_ = kInfinity, keeps_best_ = true;
    const bool converged = solve(equations);
    settings_.persists = persists, keeps_best_ = false;
    if (converged || least_norm_ == kInfinity) return converged;
    restore_best(equations);
    return find_residual(equations);
  }

  // How fast a column returns to rest by itself; 0 unless f is stiff. GMRES gives one guess for
  // all.
  double stiffness(int column) const {
    if (level_ == kKrylov) return krylov_stiffness_;
    return level_ == kFactored && factored_version_ >= 0 ? greater(0.0, -jacobian_.diagonal(column))
                                                         : 0;
  }

 private:
  enum Level { kFixedPoint, kKrylov, kFactored };
  static constexpr int kMostIterations = 60, kMostNewtonIterations = 12;
  static constexpr int kMostWakings = 3;   // restarts for columns that cease to rest
  static constexpr int kMostSetbacks = 3;  // iterations that gain next to nothing
  static constexpr int kSmallSystem = 64;  // unknowns in a row, up to which LU beats GMRES
  static constexpr int kLongestJacobian[] = {30, 8};  // in solves; by whether the system is small
  // The slowest contraction of the fixed point that is still cheaper than Newton's method.
  static constexpr double kBeatsKrylov = 0.6, kBeatsLu = 0.35, kBeatsPreferredLu = 0.15;
  static constexpr double kStaleRate = 0.25;  // of Newton's method, above which J is renewed
  // Changes, in tolerances, that end an iteration at once, and that end a stagnant one.
  static constexpr double kConverged = 0.3, kNearlyConverged = 5, kRoundingNoise = 30;

  // Above order 1, an error in K does far more later than within a short panel.
  double strictness(double order) const {
    return order > 1 ? std::pow(scheme_.h / scheme_.method.span, order - 1) : 1;
  }

  // The fixed point leaves K a value of f, but Newton's method can leave anything that Y hides.
  void set_strictness() {
    strictness_.assign(n_, 1);
    for (int c = 0; c < columns_.count(); ++c)
      strictness_[c] = strictness(scheme_.orders[scheme_.order_of[c]]);
  }

  // A guess at K can be far off in Y where f is stiff.
  void start_from_origin(const Equations& e) {
    for (int i = 0; i < s_; ++i) {
      for (size_t c = 0; c < n_; ++c) {
        e.k[i * n_ + c] = strictness_[c] < 1 ? 0 : e.origin[c] - e.known[i * n_ + c];
      }
    }
    scheme_.inverse.apply(e.k, nullptr, e.k, settings_.adjoint);
    scheme_.weights.apply(e.k, e.known, e.y, settings_.adjoint);
  }

  bool iterate(const Equations& e, Level level) {
    const bool newton = level != kFixedPoint;
    const int most = newton && !settings_.persists ? kMostNewtonIterations : kMostIterations;
    // The fixed point's K is one round behind its Y.
    const double share = newton ? 1 : strictness(scheme_.highest_order());
    const double slowest = !small_                    ? kBeatsKrylov
                           : settings_.prefers_newton ? kBeatsPreferredLu
                                                      : kBeatsLu;
    double before = kInfinity;
    bool fresh = false, renewed = false;
    if (level == kFactored && ++jacobian_age_ > kLongestJacobian[small_]) has_jacobian_ = false;
    resting_.resize(newton ? columns_.count() : 0);
    std::iota(resting_.begin(), resting_.end(), 0);
    for (int iteration = 0, setbacks = 0, wakings = 0; iteration < most; ++iteration) {
      if (!find_residual(e)) return false;
      saw_finite = true;
      if (drop_moving(e) && iteration > 0) {
        // A front that runs through a field would wake one column an iteration.
        if (++wakings == kMostWakings) resting_.clear();
        iteration = 0, before = kInfinity;
      }
      if (level == kFactored) renewed |= fresh = update_factors(e);
      if (newton && !newton_step(e, level)) {
        if (level == kKrylov || fresh) return false;
        has_jacobian_ = false;
        continue;
      }
      correct(e);
      set_allowed(e);
      for (size_t c = 0; newton && c < n_; ++c) allowed_[c] *= strictness_[c];
      const double norm = size_of_change(), rate = norm / before;
      if (norm == kInfinity) return false;
      // Hairer and Wanner's test, IV.8: the changes to come sum to norm * rate / (1 - rate). The
      // first rate is too low, and with an old Jacobian so are the first two changes.
      const bool trusted = level != kFactored || renewed || iteration > 1;
      const double coming = iteration == 0 ? 1 : iteration == 1 ? 4 * rate : rate;
      if (norm <= (trusted ? kConverged : 1e-4) ||
          (trusted && norm * coming <= 0.5 * (1 - coming) * share)) {
        return polish(e, level, coming), true;
      }
      if (keeps_best_ && norm < least_norm_)
        least_norm_ = norm, best_.assign(e.k, e.k + point.size());
      if (!newton) {
        // Volterra's iteration gathers speed, and a column that was zero settles one round late.
        if (rate > (iteration < 3 ? 1.5 : 1) * slowest) {
          if (norm <= kNearlyConverged) return polish(e, level, 1), true;
          if (rate > 1.2 || ++setbacks > 1) return false;
        }
      } else if (rate > kStaleRate) {
        if (rate > 0.5 && (fresh || level == kKrylov) && is_noise(e)) return true;
        if (rate > 0.9 && ++setbacks > kMostSetbacks && !settings_.persists) return false;
        has_jacobian_ = false;
      }
      before = norm;
    }
    return false;
  }

  // Goes on from a converged solution while that still gains towards Equations::polish.
  void polish(const Equations& e, Level level, double rate) {
    double before = kInfinity, least = kInfinity;
    for (int iteration = 0, setbacks = 0; e.polish > 0; ++iteration) {
      each_pack(n_, [&](size_t c) {
        store(&allowed_[c], e.polish * magnitude(e, c, Wide{}) + least_error(e, c));
      });
      const double norm = size_of_change();
      if (iteration > 0) rate = norm / before;
      if (norm * lesser(rate, 1.0) <= 1) return;
      // The fixed point's changes may grow for a few rounds before they fall.
      if (iteration == 0 || norm < least) {
        least = norm, best_.assign(e.k, e.k + point.size());
      } else {
        const bool is_rounding = norm * e.polish <= kRoundingNoise * settings_.eps;
        setbacks += level == kFixedPoint && !is_rounding ? 1 : kMostSetbacks;
      }
      if (setbacks >= kMostSetbacks || iteration == kMostIterations || !find_residual(e) ||
          (level != kFixedPoint && !newton_step(e, level))) {
        return restore_best(e);
      }
      correct(e);
      before = norm;
    }
  }

  void restore_best(const Equations& e) {
    std::copy(best_.begin(), best_.end(), e.k);
    scheme_.weights.apply(e.k, e.known, e.y, settings_.adjoint);
  }

  // change = f(Y) - K. Returns whether that is finite.
  bool find_residual(const Equations& e) {
    std::copy_n(e.y, point.size(), point.data());
    e.f(point.data(), value.data());
    Largest finite;
    each_pack(point.size(), [&](size_t i) {
      store(&change_[i], load(&value[i]) - load(e.k + i));
      finite.see(load(&value[i]));
    });
    return finite.value() < kInfinity;
  }

  // Adds the change to K, and turns it into that of Y.
  void correct(const Equations& e) {
    for (int c : resting_) {
      for (int i = 0; i < s_; ++i) change_[i * n_ + c] = 0;
    }
    each_pack(point.size(), [&](size_t i) { store(e.k + i, load(e.k + i) + load(&change_[i])); });
    scheme_.weights.apply(e.k, e.known, e.y, settings_.adjoint);
    scheme_.weights.apply(change_.data(), nullptr, change_.data(), settings_.adjoint);
  }

  // Newton's method holds a column still while its K and f are exactly zero, as those of an extinct
  // species are. Pivoting or an old Jacobian would leak into it, and the leak could grow, or have
  // to be resolved to its own tiny size. Returns whether a column has ceased to rest.
  bool drop_moving(const Equations& e) {
    const size_t count = resting_.size();
    auto moves = [&](int c) {
      for (size_t i = c; i < value.size(); i += n_) {
        if (value[i] != 0 || e.k[i] != 0) return true;
      }
      return false;
    };
    resting_.erase(std::remove_if(resting_.begin(), resting_.end(), moves), resting_.end());
    return resting_.size() < count;
  }

  Wide magnitude(const Equations& e, size_t c, Wide most) const {
    for (int i = 0; i < s_; ++i) most = greater(most, math::abs(load(e.y + i * n_ + c)));
    return most;
  }

  // Where f is stiff, Y is a small difference of `known` and W K.
  Wide least_error(const Equations& e, size_t c) const {
    return load(e.absolute + c) + 0x1p-50 * math::abs(load(e.known + (s_ - 1) * n_ + c)) + kTiny;
  }

  void set_allowed(const Equations& e) {
    each_pack(n_, [&](size_t c) {
      store(&allowed_[c], e.relative * magnitude(e, c, load(e.peak + c)) + least_error(e, c));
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
    each_pack(n_, [&](size_t c) {
      store(&sizes[c], magnitude(e, c, greater(load(e.peak + c), load(e.size + c))));
    });
    for (int first = 0; first < columns_.count(); first += columns_.width) {
      const double* row = &sizes[first];
      std::fill_n(&row_sizes[first], columns_.width, *std::max_element(row, row + columns_.width));
    }
  }

  // Whether what keeps Newton's method from converging is the rounding in f.
  bool is_noise(const Equations& e) {
    Vector sizes, row_sizes;
    measure(e, sizes, row_sizes);
    set_allowed(e);
    for (size_t c = 0; c < n_; ++c)
      allowed_[c] = kRoundingNoise * (allowed_[c] + settings_.eps * row_sizes[c]);
    return size_of_change() <= 1;
  }

  // Steps for finite differences. For a linear f any will do.
  void set_steps(const Equations& e) {
    measure(e, steps_, row_sizes_);
    const bool single = settings_.eps > 1e-10;
    const double share = settings_.linear ? 1 : single ? greater(3e-3, 10 * settings_.eps) : 1e-7;
    // A column that has been all but zero may be lost in the rounding of the others.
    const double blank = single ? 1e-6 : 1e-13, least = single ? 1e-2 : 1e-4;
    for (size_t c = 0; c < n_; ++c) {
      const double row = row_sizes_[c] > 1e-200 ? row_sizes_[c] : 1;
      steps_[c] = share * greater(steps_[c], e.size[c] <= blank * row ? least * row : 0);
    }
    // A column's peak makes the differences exact, unless f bends within a share of it, as it does
    // where a saturating rate has run dry. So after each failure the other size is tried.
    each_pack(steps_by_peaks_ || settings_.linear ? 0 : n_, [&](size_t c) {
      const Wide current = share * magnitude(e, c, Wide{});
      store(&steps_[c], greater(current, settings_.eps * load(&steps_[c])));
    });
  }

  void difference(const Equations& e, const double* shift, double* out) {
    auto towards = [&](double sign, double* result) {
      shifted_.resize(point.size());
      for (size_t i = 0; i < point.size(); ++i) shifted_[i] = point[i] + sign * shift[i];
      e.f(shifted_.data(), result);
      for (size_t i = 0; i < point.size(); ++i) result[i] = sign * (result[i] - value[i]);
    };
    towards(1, out);
    // Across a jump the slope would be so large that any iterate passed for converged.
    if (settings_.may_jump) {
      Vector behind(point.size());
      towards(-1, behind.data());
      for (size_t i = 0; i < point.size(); ++i) {
        if (std::abs(behind[i]) < std::abs(out[i])) out[i] = behind[i];
      }
    }
    for (size_t i = 0; i < point.size(); ++i) {
      if (!std::isfinite(out[i])) out[i] = 0;  // the shift may leave f's domain
    }
  }

  bool is_exact() const {
    return columns_.width <= BandedJacobian::kColours &&
           (columns_.rows == 1 || !settings_.rows_may_mix);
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
      jacobian_age_ = 0;
    }
    if (has_factors_ && (fresh || factored_version_ != scheme_.version)) {
      jacobian_.factor(scheme_.weights, settings_.adjoint);
      factored_version_ = scheme_.version;
    }
    return fresh;
  }

  // change = (I - J W)^-1 change
  bool newton_step(const Equations& e, Level level) {
    const bool preconditions = level == kFactored && has_factors_;
    if (preconditions) jacobian_.solve(change_.data());
    if (preconditions && is_exact()) return true;

    // GMRES works on K in units of the tolerance on Y, as far as differences of f resolve them.
    set_allowed(e);
    set_steps(e);
    const size_t size = point.size();
    Vector units(size), x(size), shift(size);
    double target = 0.3;
    for (size_t c = 0; c < n_; ++c) {
      const int column = lesser<int>(c, columns_.count() - 1);
      const double gain = std::abs(scheme_.weights.at(s_ - 1, greater(0, s_ - 2), column));
      const double unit = greater(allowed_[c], 1e-3 * e.relative * row_sizes_[c]);
      target = lesser(target, 0.3 * allowed_[c] / unit);
      for (int i = 0; i < s_; ++i)
        units[i * n_ + c] = greater(unit, 1e-150) * strictness_[c] / gain;
    }
    for (size_t i = 0; i < size; ++i) change_[i] /= units[i];
    const int most = level == kKrylov ? 30 : greater(30, int(lesser<size_t>(500, 1e8 / size)));
    const double reduction = settings_.eps > 1e-10 ? 1e-3 : 1e-6;
    const bool converged =
        gmres(change_, target, reduction, most, [&](const Vector& v, Vector& out) {
          for (size_t i = 0; i < size; ++i) x[i] = v[i] * units[i];
          scheme_.weights.apply(x.data(), nullptr, shift.data(), settings_.adjoint);
          double length = kTiny;
          for (size_t first = 0; first < size; first += n_) {
            for (size_t c = 0; c < n_; ++c)
              length = greater(length, std::abs(shift[first + c]) / steps_[c]);
          }
          for (double& entry : shift) entry /= length;
          difference(e, shift.data(), out.data());
          double moved = kTiny, response = 0;
          for (size_t i = 0; i < size; ++i) {
            moved += std::pow(shift[i] / units[i], 2);
            response -= out[i] * shift[i] / units[i] / units[i];
            out[i] = x[i] - out[i] * length;
          }
          krylov_stiffness_ = greater(0.0, response / moved);
          if (preconditions) jacobian_.solve(out.data());
          for (size_t i = 0; i < size; ++i) out[i] /= units[i];
        });
    for (size_t i = 0; i < size; ++i) change_[i] *= units[i];
    return converged;
  }

  const Scheme& scheme_;
  const Columns columns_;
  Settings settings_;
  const int s_;
  const size_t n_;
  const bool small_;  // factors cost less than Krylov steps
  Level level_ = kFixedPoint;
  int retries_ = 0, until_retry_ = 0;  // of the fixed point, at ever longer intervals
  BandedJacobian jacobian_;
  bool has_jacobian_ = false, has_factors_ = false, steps_by_peaks_ = true;
  int64_t factored_version_ = -1;
  double krylov_stiffness_ = 0;
  int jacobian_age_ = 0;  // in solves
  bool keeps_best_ = false;
  double least_norm_ = kInfinity;
  Vector best_, change_, allowed_, steps_, row_sizes_, strictness_, shifted_;
  std::vector<int> resting_;  // columns
};

}  // namespace fdefast::collocation
