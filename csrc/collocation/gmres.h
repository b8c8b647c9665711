// GMRES (Saad and Schultz, 1986), without restarts.
#pragma once

#include "collocation/basics.h"

namespace fdefast::collocation {

class Gmres {
 public:
  int steps = 0;  // of the last solve

  explicit Gmres(const Progress& progress) : progress_(progress) {}

  // Replaces b by x with A x = b, where apply(v, out) gives A v. Returns whether the residual's
  // norm fell to `target`, or by the factor `reduction`, within `most` steps.
  template <class F>
  bool solve(Vector& b, double target, double reduction, int most, F apply) {
    const size_t size = b.size();
    steps = 0;
    // In units of b's largest entry, so that no square overflows.
    Largest largest;
    each_pack(size, [&](size_t i) { largest.see(math::abs(load(&b[i]))); });
    const double unit = largest.value();
    if (unit == 0 || unit == kInfinity) return unit == 0;
    for (double& entry : b) entry /= unit;
    double length = std::sqrt(dot(b, b));
    target = greater(lesser(target / unit, 0.1 * length), reduction * length);
    std::vector<Vector> triangle;
    Vector &next = b, right{length}, cosines, sines;
    for (; std::abs(right.back()) > target && steps < most; ++steps) {
      if (steps == int(basis_.size())) grow(basis_.emplace_back(), size, progress_);
      Vector& newest = basis_[steps];
      each_pack(size,
                [&, factor = 1 / length](size_t i) { store(&newest[i], factor * load(&next[i])); });
      apply(newest, next);
      Vector& column = triangle.emplace_back(1, dot(next, basis_[0]));
      for (int k = 0; k < steps; ++k)
        column.push_back(subtract_and_dot(next, column[k], basis_[k], basis_[k + 1]));
      length = std::sqrt(subtract_and_dot(next, column.back(), newest, next));
      for (size_t k = 0; k < sines.size(); ++k) {
        const double upper = cosines[k] * column[k] + sines[k] * column[k + 1];
        column[k + 1] = cosines[k] * column[k + 1] - sines[k] * column[k];
        column[k] = upper;
      }
      const double diagonal = std::hypot(column.back(), length), residual = right.back();
      cosines.push_back(column.back() / diagonal);
      sines.push_back(length / diagonal);
      column.back() = diagonal;
      right.back() = cosines.back() * residual;
      right.push_back(-sines.back() * residual);
    }
    const bool converged = std::abs(right.back()) <= target;
    std::fill(b.begin(), b.end(), 0);
    for (int k = steps; k-- > 0;) {
      const double share = right[k] / triangle[k][k];
      for (int i = 0; i < k; ++i) right[i] -= share * triangle[k][i];
      subtract_and_dot(b, -share * unit, basis_[k], basis_[k]);
    }
    return converged;
  }

  static double dot(const Vector& x, const Vector& y) {
    Wide sum{};
    each_pack(x.size(), [&](size_t i) { sum += load(&x[i]) * load(&y[i]); });
    return sum_lanes(sum);
  }

 private:
  // x -= factor y, and then x . z, in one pass.
  double subtract_and_dot(Vector& x, double factor, const Vector& y, const Vector& z) const {
    progress_.poll_after(x.size() / kWide);
    Wide sum{};
    each_pack(x.size(), [&](size_t i) {
      const Wide rest = load(&x[i]) - factor * load(&y[i]);
      store(&x[i], rest);
      sum += rest * load(&z[i]);
    });
    return sum_lanes(sum);
  }

  const Progress& progress_;
  std::vector<Vector> basis_;  // kept, since fresh memory costs more than a step
};

}  // namespace fdefast::collocation
