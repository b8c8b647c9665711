// What the parts of the collocation solver share. It runs on the host, in double.
//
// Time is cut into panels, each with s nodes. A *column* is one scalar of the state, and a *stage
// array* holds [s][stride] numbers: the columns at each node, padded with zeros to whole packs.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "team.h"

namespace fdefast::collocation {

using Vector = std::vector<double>;
using Wide = Pack<double>;
constexpr int kWide = kLanes<double>;
constexpr int kMostStages = 12;
constexpr double kTiny = 1e-290, kInfinity = std::numeric_limits<double>::infinity();

// Why a solve ended; fdefast/_solver/plan.py turns each into words.
enum Outcome : int {
  kDone,
  kInterrupted,
  kNotFinite,
  kCollapsed,
  kStalled,
  kDiverged,
  kTooLarge,
  kRounded,
  kJumpy
};

struct Failure {
  Outcome outcome = kDone;
  double time = 0;  // from the start
};

struct Columns {
  int rows, width;

  int count() const { return rows * width; }
  int stride() const { return round_up(count(), kWide); }
};

template <class F>
FDE_DEVICE void each_pack(size_t count, F body) {
  for (size_t i = 0; i < count; i += kWide) body(i);
}

// The first `count` numbers, or a pack of them, in double.
inline Wide widened(const double* from, size_t count) { return load(from, count); }
inline Wide widened(const float* from, size_t count) {
  return __builtin_convertvector(detail::half<0>(load(from, count)), Wide);
}

// Writes them back.
inline void narrow(double* to, Wide value, size_t count) { store(to, value, count); }
inline void narrow(float* to, Wide value, size_t count) {
  const auto half = __builtin_convertvector(value, VectorOf<float, kWide>::Aligned);
  const auto whole = detail::joined(half, half, std::make_integer_sequence<int, kLanes<float>>{});
  store(to, whole, lesser<size_t>(count, kWide));
}

// Between -1 and 1; good enough to pick a direction.
inline double next_random(uint32_t& state) {
  state = state * 1664525 + 1013904223;
  return state * 0x1p-31 - 1;
}

// Keeps the largest value that it is shown, and infinity once one is not finite.
class Largest {
 public:
  void see(Wide x) {
    most_ = greater(most_, x);
    poison_ += x - x;
  }
  double value() const {
    double most = 0;
    for (int i = 0; i < kWide; ++i) most = greater(most, most_[i]);
    return sum_lanes(poison_) == 0 ? most : kInfinity;
  }

 private:
  Wide most_{}, poison_{};
};

// Calls body with the number of stages as a constant, so that its sums stay in registers.
template <class F>
FDE_DEVICE void with_stages(int stages, F body) {
  switch (stages) {
    case 1:
      return body(std::integral_constant<int, 1>{});
    case 2:
      return body(std::integral_constant<int, 2>{});
    case 5:
      return body(std::integral_constant<int, 5>{});
    case 8:
      return body(std::integral_constant<int, 8>{});
    default:
      return body(std::integral_constant<int, kMostStages>{});
  }
}

// The nodes on [0, 1], the last at 1, with the tables of fdefast/_kernels/collocation.py.
struct Nodes {
  int s;
  const double* at;           // [s]
  const double* to_legendre;  // [s][s]: coefficient k of the polynomial through values j
  const double* barycentric;  // [s + 1], for the points 0 and `at`
  const double* tails;        // [2][s + 1]: the last two Legendre coefficients through those

  explicit Nodes(Call& call)
      : s(call.integer("stages")),
        at(call.array<double>("nodes", s * (s + 4) + 3)),
        to_legendre(at + s),
        barycentric(to_legendre + s * s),
        tails(barycentric + s + 1) {
    with_stages(s, [&](auto stages) { require(s == stages, "no such number of stages"); });
  }

  bool starts_at_zero() const { return at[0] == 0; }

  // The weights at x of the values at 0 and at the nodes.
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
};

// A panel as the adjoint needs it. fdefast/_kernels/collocation.py mirrors the layout.
struct Panel {
  double start, end, h;        // from the first time. The last panel has no end
  double times[kMostStages];   // as f sees them
  double orders[kMostStages];  // where the order varies
};

// What the caller does when it is called back; fdefast/_kernels/collocation.py mirrors it.
enum Request : int { kEvaluate, kEvaluateNudged, kPull, kPullFinally, kOrders, kJacobians };

inline void ask(Crew& crew, Request request, int64_t panel = 0) {
  if (!crew.call_back(request, panel)) throw Failure{kInterrupted};
}

}  // namespace fdefast::collocation
