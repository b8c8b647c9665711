// What the parts of the collocation solver share. It runs on the host, in double.
//
// Time is cut into panels, each with s nodes. A *column* is one scalar of the state, and a *stage
// array* holds [s][stride] numbers: the columns at each node, padded with zeros to whole packs.
#pragma once

#include <algorithm>
#include <functional>
#include <limits>
#include <vector>

#include "team.h"

namespace fdefast::collocation {

using Vector = std::vector<double>;
using Wide = Pack<double>;
constexpr int kWide = kLanes<double>;
struct Packed {  // for a std::vector, which would drop the alignment of Wide itself
  Wide value;
};
using Packs = std::vector<Packed>;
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
  kJumpy,
  kRounded,
  kHidden,
  kNeedsDouble
};

struct Failure {
  Outcome outcome = kDone;
  double time = 0;  // from the start
};

constexpr size_t kItemsBetweenPolls = 1024;  // a poll costs as much as a few dozen

// Lets the caller see how far a tile is, and stop it. Whatever may take long polls.
class Progress {
 public:
  explicit Progress(Crew& crew, double done = 0) : crew_(crew), done_(done) {}

  void report(double done) { done_ = done, poll(); }
  void poll() const {
    if (!crew_.proceed(done_)) throw Failure{kInterrupted};
  }
  void poll_after(size_t items) const {
    if (items > kItemsBetweenPolls) poll();
  }
  void poll_at(size_t item) const {
    if (item % kItemsBetweenPolls == 0 && item > 0) poll();
  }

 private:
  Crew& crew_;
  double done_;
};

// As resize, with polls: fresh memory is slow to touch.
template <class T>
void grow(std::vector<T>& array, size_t size, const Progress& progress) {
  constexpr size_t kAtOnce = (1 << 24) / sizeof(T);
  if (size > array.capacity() && size > kAtOnce) array.reserve(greater(size, 2 * array.size()));
  for (; array.size() + kAtOnce < size; progress.poll()) array.resize(array.size() + kAtOnce);
  array.resize(size);
}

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
template <int Stages = kMostStages, class F>
FDE_DEVICE void with_stages(int stages, F body) {
  if (Stages == 1 || stages == Stages) return body(std::integral_constant<int, Stages>{});
  if constexpr (Stages > 1) with_stages<Stages - 1>(stages, body);
}

// What a panel starts at. After anything but kSmooth the solution is singular.
enum Onset : int { kSmooth, kKink, kJump, kMovingJump };

// fdefast/_kernels/collocation.py mirrors the layout.
struct Panel {
  double start, end;        // from the first time
  double earliest, latest;  // of the times that f sees, which keeps it on one side of a jump
  double onset;

  double h() const { return end - start; }
};

// Times at which f is evaluated together. fdefast/_kernels/collocation.py mirrors the layout.
struct Points {
  double count;
  double offsets[kMostStages];  // from the first time
  double times[kMostStages];    // as f sees them
  double orders[kMostStages];   // where the order varies

  void set(int i, const Panel& panel, double t0, double offset) {
    count = i + 1;
    times[i] = lesser(greater(t0 + offset, panel.earliest), panel.latest);
    offsets[i] = times[i] == t0 + offset ? offset : times[i] - t0;
  }
};

// What the caller does when it is called back; fdefast/_kernels/collocation.py mirrors it.
enum Request : int { kEvaluate, kOrders, kJacobians, kProduct, kFinalProduct, kQuadratureError };

inline void ask(Crew& crew, Request request, int64_t index = 0) {
  if (!crew.call_back(request, index)) throw Failure{kInterrupted};
}

}  // namespace fdefast::collocation
