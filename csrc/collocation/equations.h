// One panel's equations, K = f(known + W K), and the state of an iteration on them.
//
// The adjoint's equations have the same form, with the transposes of W and of f's Jacobian.
#pragma once

#include "collocation/scheme.h"

namespace fdefast::collocation {

constexpr int kSmallSystem = 64;  // unknowns in a row, up to which dense LU beats GMRES
constexpr int64_t kMostFactorEntries = 1 << 27;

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
  const double* forcing = nullptr;      // a stage array to add to a linear f
};

struct IterationSettings {
  double eps;  // of f's arithmetic
  bool prefers_newton, rows_may_mix, adjoint;
  bool persists;          // there is no shorter step to fall back on
  bool may_jump;          // f, with y
  bool linear = adjoint;  // f, as that of a tangent is too

  bool is_single() const { return eps > 1e-10; }
};

class Iterate {
 public:
  const Scheme& scheme;
  const Columns columns;
  const IterationSettings settings;
  const Progress& progress;
  const int s;
  const size_t n;
  Vector point, value;  // the last evaluation of f
  Vector change;        // a stage array: of K, and once that is applied, of Y
  Vector allowed;       // for each column, the error in Y that the iteration may leave
  Vector floor;         // under that, from `spread`
  Vector strictness;    // of Newton's method, as a share of `allowed`
  // What reaches each column of a stiff field from those around it, within the panel. Empty unless
  // the last solve used a sparse Jacobian.
  struct Spread {
    Vector size, rounding;
  } spread;

  Iterate(const Scheme& scheme, Columns columns, IterationSettings settings)
      : scheme(scheme),
        columns(columns),
        settings(settings),
        progress(scheme.progress),
        s(scheme.s),
        n(columns.stride()),
        point(s * n),
        value(s * n),
        change(s * n),
        allowed(n),
        floor(n) {
    progress.poll_after(s * n);
  }

  // Makes `floor` of `spread`, whose sizes are estimates until Y has taken a change.
  void set_floor(const Equations& e, bool has_changed) {
    // The adjoint of a loss at a few points has tails that fall without end.
    constexpr double kEndOfTails = 1e-24;
    if (spread.rounding.empty()) return;
    Vector sizes, largest;
    has_changed ? measure(e, sizes, largest) : largest_of_rows(spread.size, largest);
    for (size_t c = 0; c < n; ++c) {
      spread.size[c] = lesser(spread.size[c], largest[c]);
      floor[c] = lesser(spread.rounding[c], e.relative * spread.size[c]) +
                 settings.linear * kEndOfTails * largest[c];
    }
  }

  void forget_spread() {
    if (!spread.rounding.empty()) spread.rounding.clear(), std::fill(floor.begin(), floor.end(), 0);
  }

  // out = base + W x
  void weigh(const double* x, const double* base, double* out) const {
    scheme.weights.apply(x, base, out, settings.adjoint);
  }

  void evaluate(const Equations& e, const double* y, double* out) const {
    progress.poll_after(s * n);
    e.f(y, out);
  }

  // change = f(Y) - K. Returns whether that is finite.
  bool find_residual(const Equations& e) {
    std::copy_n(e.y, point.size(), point.data());
    evaluate(e, point.data(), value.data());
    Largest finite;
    each_pack(point.size(), [&](size_t i) {
      if (e.forcing) store(&value[i], load(&value[i]) + load(e.forcing + i));
      store(&change[i], load(&value[i]) - load(e.k + i));
      finite.see(load(&value[i]));
    });
    return finite.value() < kInfinity;
  }

  // The largest of `most` and the magnitudes in a stage array, for a pack of columns.
  Wide magnitude(const double* x, size_t c, Wide most = Wide{}) const {
    for (int i = 0; i < s; ++i) most = greater(most, math::abs(load(x + i * n + c)));
    return most;
  }

  void allow_tolerance(const Equations& e) {
    each_pack(n, [&](size_t c) {
      store(&allowed[c], e.relative * magnitude(e.y, c, load(e.peak + c)) + least_error(e, c));
    });
  }

  void allow_polish(const Equations& e) {
    each_pack(
        n, [&](size_t c) { store(&allowed[c], e.polish * magnitude(e.y, c) + least_error(e, c)); });
  }

  // Relative to what is allowed.
  double size_of_change() const {
    Largest norm;
    each_pack(n, [&](size_t c) {
      const Wide weight = 1 / load(&allowed[c]);
      for (int i = 0; i < s; ++i) norm.see(math::abs(load(&change[i * n + c])) * weight);
    });
    return norm.value();
  }

  // For each column, the size of the states that f sees; and the largest of its row.
  void measure(const Equations& e, Vector& sizes, Vector& row_sizes) const {
    sizes.resize(n);
    each_pack(n, [&](size_t c) {
      store(&sizes[c], magnitude(e.y, c, greater(load(e.peak + c), load(e.size + c))));
    });
    largest_of_rows(sizes, row_sizes);
  }

  void largest_of_rows(const Vector& sizes, Vector& largest) const {
    largest.assign(n, 0);
    for (int first = 0; first < columns.count(); first += columns.width) {
      const double* row = &sizes[first];
      std::fill_n(&largest[first], columns.width, *std::max_element(row, row + columns.width));
    }
  }

 private:
  // Where f is stiff, Y is a small difference of `known` and W K.
  Wide least_error(const Equations& e, size_t c) const {
    return load(e.absolute + c) + load(&floor[c]) +
           0x1p-50 * math::abs(load(e.known + (s - 1) * n + c)) + kTiny;
  }
};

}  // namespace fdefast::collocation
