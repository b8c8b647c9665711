// The slope of a ReLU at a node, made fit for quadrature over the steps on either side.
//
// That slope is a step in a margin. Sampled at the nodes, it leaves an error of order h in every
// gradient. The gate is instead its mean under the node's hat function, with the margin taken as
// linear between nodes, and leaves an error of order h^2.
#pragma once

#include "team.h"

namespace fdefast {

// The share of half a hat in which a margin that goes from `own` to `other` is positive.
template <class V>
FDE_DEVICE V positive_share(V own, V other) {
  using T = Scalar<V>;
  const V zero{}, one = splat(T(1)), rest = other / (other - own), beyond = rest * rest;
  return select(own > 0, select(other < 0, one - beyond, one), select(other > 0, beyond, zero));
}

// `share_before` is that of the hat which lies before the node.
template <class V>
FDE_DEVICE V hat_gate(V before, V own, V after, Scalar<V> share_before) {
  const V late = positive_share(own, after);
  return late + share_before * (positive_share(own, before) - late);
}

// Replaces up to `count` margins at each node by their gates. The nodes' rows are `stride` apart.
template <class T>
FDE_DEVICE void margins_to_hat_gates(T* x, int count, int64_t stride, const double* times,
                                     int64_t last) {
  Pack<T> own = load(x, count), before = own;
  for (int64_t n = 0; n <= last; ++n, x += stride) {
    const Pack<T> after = n < last ? load(x + stride, count) : own;
    const double start = times[n - (n > 0)], width = times[n + (n < last)] - start;
    store(x, hat_gate(before, own, after, T(width > 0 ? (times[n] - start) / width : 0)), count);
    before = own, own = after;
  }
}

// One node of a called f.
template <class T>
struct HatGates {
  int64_t count;
  const T *before, *margins, *after;
  T share_before, leak;  // the leak is the slope below zero
  T* gates;

  explicit HatGates(Call& call)
      : count(call.integer("count")),
        before(call.array<T>("before", count)),
        margins(call.array<T>("margins", count)),
        after(call.array<T>("after", count)),
        share_before(call.real("share_before")),
        leak(call.real("leak")),
        gates(call.output<T>("gates", count)) {}

  Geometry geometry(const Limits& limits) const { return spread(count, 8192, limits); }

  FDE_DEVICE void operator()(Team& team) const {
    team.each_in_launch<T>(count, [&](int64_t i) {
      const int64_t left = count - i;
      const Pack<T> gate = hat_gate(load(before + i, left), load(margins + i, left),
                                    load(after + i, left), share_before);
      store(gates + i, leak + (1 - leak) * gate, left);
    });
  }
};

}  // namespace fdefast
