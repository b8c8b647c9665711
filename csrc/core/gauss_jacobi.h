// Gauss rules for the densities proportional to u^(p-1) (1-u)^(q-1) on [0, 1], with their
// derivatives in p and q. The weights sum to 1, so a rule stays finite as p goes to 0.
//
// The orthonormal polynomials obey  b_{k+1} P_{k+1} = (u - a_k) P_k - b_k P_{k-1}.  Every node is
// found on its own, by Newton's method inside a bracket that the signs of P_0 .. P_n maintain
// (Sturm's theorem). Its weight is 1 / sum_{k<n} P_k^2.
//
// That recurrence holds u to an absolute rounding error, which at a distance v from an end grows by
// min(1 / v, n^2) in the weight. Where that is too much, `end_weight` works in v itself.
#pragma once

#include "team.h"

namespace fdefast {

struct JacobiRules {
  using V = Pack<double>;
  // Stands in for p = 0, where the recurrence breaks off. The rule is the same to rounding.
  static constexpr double kLeastShape = 1e-30;
  static constexpr int kMostIterations = 200;
  // The growth of rounding errors that a weight may suffer: about 12 digits remain.
  static constexpr double kMostGrowth = 4096;

  int64_t rules;
  int n;
  const double *p, *q;
  double *nodes, *weights;  // [rules][n]
  double* slopes;           // [nodes, weights][d/dp, d/dq][rules][n], or null

  explicit JacobiRules(Call& call) : rules(call.integer("rules")), n(int(call.integer("n"))) {
    require(rules >= 0 && n > 0, "rules or n out of range");
    p = call.array<double>("p", rules);
    q = call.array<double>("q", rules);
    nodes = call.output<double>("nodes", rules * n);
    weights = call.output<double>("weights", rules * n);
    slopes = call.output<double>("slopes", call.integer("with_slopes") ? 4 * rules * n : 0);
    if (!call.integer("with_slopes")) slopes = nullptr;
  }

  // Entry k of each row: a_k, b_{k+1}, 1 / b_{k+1}, then d a_k and d log b_{k+1}^2 in p and q.
  // For `end_weight`, z_{2k} and z_{2k+1} of the density, and then of its mirror image.
  enum Row {
    kCentre,
    kLink,
    kInverseLink,
    kCentreSlope,
    kLinkSlope = 5,
    kFactors = 7,
    kMirrorFactors = 9,
    kRows = 11
  };

  Geometry geometry(const Limits& limits) const {
    const int64_t tasks = Team::kOnGpu ? lesser(rules, 32 * limits.workers)
                                       : spread(rules, 1 + 16384 / n / n, limits).tasks;
    return {tasks, lesser(round_up(n, 32), 256), 0, int64_t(sizeof(double)) * kRows * n};
  }

  FDE_DEVICE void operator()(Team& team) const {
    double* table = reinterpret_cast<double*>(team.scratch);
    for (int64_t rule = team.task; rule < rules; rule += team.tasks) {
      const double left = greater(p[rule], kLeastShape), right = greater(q[rule], kLeastShape);
      team.each<double>(n, [&](int first) { write_recurrence(table, first, left, right); });
      team.sync();
      team.each<double>(n, [&](int first) {
        const V index = indices(first);
        const V u = root(table, index, first_guess(index, left, right));
        write_rule(table, u, rule * n + first, n - first);
      });
      team.sync();
    }
  }

 private:
  FDE_DEVICE bool refines_ends() const { return double(n) * n > kMostGrowth; }

  // Lanes past the end repeat the last index.
  FDE_DEVICE V indices(int first) const {
    return lesser(make_pack<double>([](int i) { return double(i); }) + double(first),
                  splat(n - 1.0));
  }

  // The coefficients z_i of the density's continued fraction: a_k = z_{2k} + z_{2k+1} and
  // b_{k+1}^2 = z_{2k+1} z_{2k+2}. They are positive products, so nothing cancels.
  struct Coefficient {
    V value, log_slope[2];
  };
  FDE_DEVICE static Coefficient odd_coefficient(V k, double p, double q) {
    const V outer = 1 / (2 * k + (p + q));
    const V top = select(k > 0, (k - 1) + (p + q), splat(1.0));
    const V inner = 1 / (top + k), common = 1 / top - inner - outer;
    return {(k + p) * outer * top * inner, {common + 1 / (k + p), common}};
  }
  // z_{2k+2}
  FDE_DEVICE static Coefficient even_coefficient(V k, double p, double q) {
    const V outer = 1 / ((2 * k + 1) + (p + q)), inner = 1 / (2 * k + (p + q));
    return {(k + 1) * outer * (k + q) * inner, {-outer - inner, 1 / (k + q) - outer - inner}};
  }

  // z_{2k}
  FDE_DEVICE static Coefficient earlier_coefficient(V k, double p, double q) {
    Coefficient z = even_coefficient(greater(k - 1, V{}), p, q);
    z.value = select(k > 0, z.value, V{});
    return z;
  }

  FDE_DEVICE void write_recurrence(double* table, int first, double p, double q) const {
    const V k = indices(first);
    const Coefficient odd = odd_coefficient(k, p, q), after = even_coefficient(k, p, q);
    const Coefficient before = earlier_coefficient(k, p, q);
    auto write = [&](int row, V value) { store(table + row * n + first, value, n - first); };
    const V link = math::sqrt(odd.value * after.value);
    write(kCentre, before.value + odd.value);
    write(kLink, link);
    write(kInverseLink, 1 / link);
    FDE_UNROLL
    for (int d = 0; d < 2; ++d) {
      write(kCentreSlope + d, before.value * before.log_slope[d] + odd.value * odd.log_slope[d]);
      write(kLinkSlope + d, odd.log_slope[d] + after.log_slope[d]);
    }
    if (!refines_ends()) return;
    write(kFactors, before.value);
    write(kFactors + 1, odd.value);
    write(kMirrorFactors, earlier_coefficient(k, q, p).value);
    write(kMirrorFactors + 1, odd_coefficient(k, q, p).value);
  }

  // The leading asymptotic term. A node that hugs an end is approached from that end.
  FDE_DEVICE V first_guess(V index, double p, double q) const {
    const V sine = math::sin((index + (0.5 * p + 0.25)) * (kPi / (2 * n + p + q - 1)));
    const V guess = select(index == (p < 0.25 ? 0.0 : -1.0), V{}, sine * sine);
    return select(index == (q < 0.25 ? n - 1.0 : -1.0), splat(1.0), guess);
  }

  // The zero of P_n that has `index` zeros below it.
  FDE_DEVICE V root(const double* table, V index, V u) const {
    const V one = splat(1.0), above = (n - 1.0) - index;
    const V rising = 1 - 2 * (above - 2 * math::floor(above * 0.5));  // the sign of P_n' there
    V low{}, high = one, last_step = splat(4.0), searching = one;
    for (int iteration = 0; iteration < kMostIterations && any(searching > 0); ++iteration) {
      V value = one, previous{}, slope{}, previous_slope{}, sign = one, zeros_above{};
      double link = 0;
      for (int k = 0; k < n; ++k) {
        const double inverse = table[kInverseLink * n + k], back = link * inverse;
        const V shift = (u - table[kCentre * n + k]) * inverse;
        const V next = shift * value - back * previous;
        const V next_slope = shift * slope + (value * inverse - back * previous_slope);
        previous = value, value = next, previous_slope = slope, slope = next_slope;
        const V next_sign = math::copysign(one, next);
        zeros_above += 0.5 - 0.5 * sign * next_sign;
        sign = next_sign, link = table[kLink * n + k];
      }
      low = select(zeros_above > above, u, low);
      high = select(zeros_above > above, high, u);
      const V step = value / slope, size = math::abs(step), newton = u - step;
      const auto adjacent = (math::abs(zeros_above - above - 0.5) < 1) & (slope * rising > 0);
      const auto found = adjacent & (size <= 1e-9 * u * (1 - u) + lesser(1e-7 * u, one * 1e-15));
      const auto gaining = adjacent & (newton > low) & (newton < high) & (2 * size < last_step);
      const V next = select(found | gaining, newton, 0.5 * (low + high));
      last_step = select(gaining, size, high - low);
      u = select(searching > 0, next, u);
      searching = select(found, V{}, searching);
    }
    return u;
  }

  // The weight of the node near u, by the recurrence in factors, to which v is never added:
  //   b_{k+1} R_k = P_k - z_{2k} R_{k-1},   P_{k+1} = v R_k - z_{2k+1} P_k / b_{k+1}.
  // The first pass is a Newton step, which gives v its full relative precision.
  FDE_DEVICE V end_weight(const double* table, V u) const {
    const auto mirrored = u > 0.5;
    auto factor = [&](int row, int k) {
      return select(mirrored, splat(table[(kMirrorFactors + row) * n + k]),
                    splat(table[(kFactors + row) * n + k]));
    };
    V v = lesser(u, 1 - u), sum{};
    for (int pass = 0; pass < 2; ++pass) {
      V value = splat(1.0), slope{}, between{}, between_slope{};
      sum = V{};
      for (int k = 0; k < n; ++k) {
        const double inverse = table[kInverseLink * n + k];
        const V even = factor(0, k) * inverse, odd = factor(1, k) * inverse;
        sum += value * value;
        between = value * inverse - even * between;
        between_slope = slope * inverse - even * between_slope;
        slope = v * between_slope + (between - odd * slope);
        value = v * between - odd * value;
      }
      v -= value / slope;
    }
    return 1 / sum;
  }

  FDE_DEVICE void write_rule(const double* table, V u, int64_t at, int count) const {
    // Derivatives in p, q and u. They hold the norms fixed, whose own change is in log_norm_slope:
    // with it they would grow as 1 / p and drown the derivative of the node.
    V value = splat(1.0), previous{}, slope[3] = {}, previous_slope[3] = {};
    V sum{}, sum_slope[3] = {};
    double link = 0, link_slope[2] = {}, log_norm_slope[2] = {};
    for (int k = 0; k < n; ++k) {
      const double inverse = table[kInverseLink * n + k], back = link * inverse;
      const V shift = (u - table[kCentre * n + k]) * inverse;
      sum += value * value;
      if (slopes) {
        FDE_UNROLL
        for (int d = 0; d < 3; ++d) {
          V source = value * inverse;
          sum_slope[d] += 2 * value * slope[d];
          if (d < 2) {
            source = source * -table[(kCentreSlope + d) * n + k] - back * link_slope[d] * previous;
            sum_slope[d] -= value * value * log_norm_slope[d];
            log_norm_slope[d] += link_slope[d] = table[(kLinkSlope + d) * n + k];
          }
          const V next = shift * slope[d] + (source - back * previous_slope[d]);
          previous_slope[d] = slope[d], slope[d] = next;
        }
      }
      const V next = shift * value - back * previous;
      previous = value, value = next, link = table[kLink * n + k];
    }
    const auto near_end = lesser(u, 1 - u) < 1 / kMostGrowth;
    const V weight =
        refines_ends() && any(near_end) ? select(near_end, end_weight(table, u), 1 / sum) : 1 / sum;
    store(nodes + at, u, count);
    store(weights + at, weight, count);
    if (!slopes) return;
    FDE_UNROLL
    for (int d = 0; d < 2; ++d) {
      const V motion = -slope[d] / slope[2];
      const V growth = -weight * (weight * (sum_slope[d] + sum_slope[2] * motion));
      store(slopes + d * rules * n + at, motion, count);
      // The sums overflow where the weight is as good as zero.
      store(slopes + (2 + d) * rules * n + at, select(weight > 1e-280, growth, V{}), count);
    }
  }
};

// Rules are made in double for either precision.
template <class>
using GaussJacobi = JacobiRules;

}  // namespace fdefast
