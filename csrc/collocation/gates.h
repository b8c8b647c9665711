// The slope of a kink, such as a ReLU's, made fit for the quadrature of a panel.
//
// That slope is a step H(z(t)) in a margin z. Sampled at the nodes, it leaves an error of order h
// in every gradient. Its gate at node j is instead the integral of H times that node's Lagrange
// polynomial, over the node's weight. Sums over the nodes then integrate H times a polynomial
// exactly, and the error is of the order of that in the values.
#pragma once

#include "collocation/nodes.h"

namespace fdefast::collocation {

namespace detail {

// P_0 .. P_count-1 on [0, 1].
inline void legendre(double x, int count, double* p) {
  p[0] = 1, p[1] = 2 * x - 1;
  for (int k = 1; k + 1 < count; ++k)
    p[k + 1] = ((2 * k + 1) * p[1] * p[k] - k * p[k - 1]) / (k + 1);
}

// `z` has the margin at the panel's start and at the nodes.
inline void gates_of_one(const Nodes& nodes, const double* z, double* gates) {
  constexpr int kSecantSteps = 2;  // after the first, towards each root
  const int s = nodes.s;
  double coefficients[kMostStages] = {}, moments[kMostStages] = {double(z[0] > 0)};
  double p[kMostStages + 1];
  for (int k = 0; k < s; ++k) {
    for (int j = 0; j < s; ++j) coefficients[k] += nodes.to_legendre[k * s + j] * z[j + 1];
  }
  for (int i = 0; i < s; ++i) {
    if ((z[i] > 0) == (z[i + 1] > 0)) continue;
    double ends[] = {i ? nodes.at[i - 1] : 0, nodes.at[i]}, at_ends[] = {z[i], z[i + 1]}, x;
    for (int step = 0;; ++step) {
      x = ends[0] + (ends[1] - ends[0]) * at_ends[0] / (at_ends[0] - at_ends[1]);
      legendre(x, s + 1, p);
      if (step == kSecantSteps) break;
      double value = 0;
      for (int k = 0; k < s; ++k) value += coefficients[k] * p[k];
      const int side = (value > 0) == (z[i + 1] > 0);
      ends[side] = x, at_ends[side] = value;
    }
    // The integrals of each P_k from the root to the end.
    const double sign = z[i + 1] > 0 ? 1 : -1;
    moments[0] += sign * (1 - x);
    for (int k = 1; k < s; ++k) moments[k] += sign * (p[k - 1] - p[k + 1]) / (4 * k + 2);
  }
  for (int j = 0; j < s; ++j) {
    gates[j] = 0;
    for (int k = 0; k < s; ++k) gates[j] += nodes.to_legendre[k * s + j] * moments[k];
    gates[j] /= nodes.quadrature_weight(j);
  }
}

}  // namespace detail

// Replaces `count` margins at each node by their gates. The nodes' rows are `stride` apart.
template <class T>
void margins_to_gates(const Nodes& nodes, T* x, int64_t count, int64_t stride) {
  using V = Pack<T>;
  const int s = nodes.s;
  double at_start[kMostStages];
  nodes.lagrange(0, at_start);
  for (int64_t first = 0; first < count; first += kLanes<T>) {
    const int64_t left = count - first;
    V z[kMostStages + 1], positives{};
    z[0] = V{};
    for (int j = 0; j < s; ++j) {
      z[0] += T(at_start[j]) * (z[j + 1] = load(x + j * stride + first, left));
      const V step = select(z[j + 1] > 0, splat(T(1)), V{});
      store(x + j * stride + first, step, left);
      positives += step;
    }
    positives += select(z[0] > 0, splat(T(1)), V{});
    const auto crosses = (positives > 0) & (positives <= T(s)) & (z[0] - z[0] == 0);
    if (!any(crosses)) continue;
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      if (!crosses[lane]) continue;
      double own[kMostStages + 1], gates[kMostStages];
      for (int j = 0; j <= s; ++j) own[j] = z[j][lane];
      detail::gates_of_one(nodes, own, gates);
      for (int j = 0; j < s; ++j) x[j * stride + first + lane] = T(gates[j]);
    }
  }
}

// The same for a called f, in place, on (panels, s, count).
template <class T>
void launch_gates(Call& call) {
  const Nodes nodes(call, "stages", "nodes");
  const int64_t panels = call.integer("panels"), count = call.integer("count");
  T* margins = call.array<T>("margins", panels * nodes.s * count);
  for (int64_t panel = 0; panel < panels; ++panel)
    margins_to_gates(nodes, margins + panel * nodes.s * count, count, count);
}

}  // namespace fdefast::collocation
