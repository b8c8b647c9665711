// The nodes of a panel, and the polynomials through values at them.
#pragma once

#include "collocation/basics.h"

namespace fdefast::collocation {

// On [0, 1], the last at 1. fdefast/_kernels/collocation.py makes the table.
struct Nodes {
  int s;
  const double* at;           // [s]
  const double* to_legendre;  // [s][s]: coefficient k of the polynomial through values j
  const double* barycentric;  // [s + 1], for the points 0 and `at`
  const double* tails;        // [2][s + 1]: the last two Legendre coefficients through those

  Nodes(Call& call, const char* count, const char* table)
      : s(call.integer(count)),
        at(call.array<double>(table, s * (s + 4) + 3)),
        to_legendre(at + s),
        barycentric(to_legendre + s * s),
        tails(barycentric + s + 1) {
    require(0 < s && s <= kMostStages, "no such number of stages");
  }

  bool starts_at_zero() const { return at[0] == 0; }
  double quadrature_weight(int node) const { return to_legendre[node]; }

  // For the states: the weights at x of the values at 0 and at the nodes.
  void interpolate(double x, double* weights) const {
    double product = starts_at_zero() ? 1 : x;
    for (int i = 0; i < s; ++i) {
      weights[i + 1] = product * barycentric[i + 1];
      product *= x - at[i];
    }
    product = 1;
    for (int i = s - 1; i >= 0; --i) {
      weights[i + 1] *= product;
      product *= x - at[i];
    }
    weights[0] = product * barycentric[0];
  }

  // For K: the weights at x of the values at the nodes alone, of which none may be at 0.
  void lagrange(double x, double* weights) const {
    for (int i = 0; i < s; ++i) {
      weights[i] = barycentric[i + 1] * at[i];
      for (int j = 0; j < s; ++j) weights[i] *= i == j ? 1 : x - at[j];
    }
  }
};

// out = the sum of weights[j] times row j of x, for `rows` rows of n numbers.
inline void combine(const double* weights, int rows, const double* x, size_t n, double* out) {
  each_pack(n, [&](size_t c) {
    Wide sum{};
    for (int j = 0; j < rows; ++j) sum += weights[j] * load(x + j * n + c);
    store(out + c, sum);
  });
}

// Between the nodes of a solution and those of its check. A row is for a node of the check.
struct Transfer {
  double states[kMostStages][kMostStages + 1];  // interpolates the solution's states
  double values[kMostStages][kMostStages];      // and its K
  // The transposes of the same from the check to the solution, which carry gradients across.
  double states_gradient[kMostStages + 1][kMostStages + 1];
  double values_gradient[kMostStages][kMostStages];

  Transfer(const Nodes& solution, const Nodes& check) {
    for (int i = 0; i < check.s; ++i) {
      solution.interpolate(check.at[i], states[i]);
      solution.lagrange(check.at[i], values[i]);
    }
    double weights[kMostStages + 1];
    for (int j = 0; j <= solution.s; ++j) {
      const double x = j ? solution.at[j - 1] : 0;
      check.interpolate(x, weights);
      for (int i = 0; i <= check.s; ++i) states_gradient[i][j] = weights[i];
      check.lagrange(x, weights);
      for (int i = 0; j && i < check.s; ++i) values_gradient[i][j - 1] = weights[i];
    }
  }
};

}  // namespace fdefast::collocation
