// GMRES (Saad and Schultz, 1986), without restarts.
#pragma once

#include "collocation/basics.h"

namespace fdefast::collocation {

// Replaces b by x with A x = b, where apply(v, out) gives A v. Returns whether the residual's norm
// fell to `target`, or by the factor `reduction`, within `most` steps.
template <class F>
bool gmres(Vector& b, double target, double reduction, int most, F apply) {
  const size_t size = b.size();
  auto dot = [&](const Vector& x, const Vector& y) {
    Wide sum{};
    each_pack(size, [&](size_t i) { sum += load(&x[i]) * load(&y[i]); });
    return sum_lanes(sum);
  };
  auto add = [&](Vector& x, double factor, const Vector& y) {
    each_pack(size, [&](size_t i) { store(&x[i], load(&x[i]) + factor * load(&y[i])); });
  };
  // In units of b's largest entry, so that no square overflows.
  Largest largest;
  each_pack(size, [&](size_t i) { largest.see(math::abs(load(&b[i]))); });
  const double unit = largest.value();
  if (unit == 0 || unit == kInfinity) return unit == 0;
  for (double& entry : b) entry /= unit;
  double length = std::sqrt(dot(b, b));
  target = greater(lesser(target / unit, 0.1 * length), reduction * length);
  std::vector<Vector> basis, triangle;
  Vector next = b, right{length}, cosines, sines;
  while (std::abs(right.back()) > target && int(basis.size()) < most) {
    add(basis.emplace_back(size), 1 / length, next);
    apply(basis.back(), next);
    Vector& column = triangle.emplace_back();
    for (const Vector& earlier : basis) {
      column.push_back(dot(next, earlier));
      add(next, -column.back(), earlier);
    }
    length = std::sqrt(dot(next, next));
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
  for (size_t k = basis.size(); k-- > 0;) {
    const double share = right[k] / triangle[k][k];
    for (size_t i = 0; i < k; ++i) right[i] -= share * triangle[k][i];
    add(b, share * unit, basis[k]);
  }
  return converged;
}

}  // namespace fdefast::collocation
