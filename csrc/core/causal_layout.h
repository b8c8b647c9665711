// What the whole-sequence history sums share: where their series lie, and who works on what.
//
// Under a rule of history_tables.h they map x_0 .. x_{N-1} to N + 1 sums: 0, and then
//
//   sum[n + 1] = sum_{j <= n} w[n - j] x_j + start[n] x_0,
//
// the integral at step n + 1 less its newest term. The adjoint maps N + 1 gradients to N.
//
// With `of_slopes`, x_n is the slope between N + 1 given samples. The adjoint then gives the
// gradients of their differences.
#pragma once

#include "core/history_tables.h"

namespace fdefast {

// The members of a team whose packs lie side by side, and the values that they hold between them.
constexpr int kAbreast = Team::kOnGpu ? 32 : 1;
template <class T>
constexpr int kStrip = kAbreast * kLanes<T>;

// Series along the middle axis of (outer, time, inner), once for all orders or once for each.
template <class T>
struct CausalSeries {
  int64_t orders, series, steps, inner;
  bool adjoint, of_slopes;
  int64_t input_stride;  // from order to order
  const T* input;

  explicit CausalSeries(Call& call)
      : orders(call.integer("orders")),
        series(call.integer("series")),
        steps(call.integer("steps")),
        inner(call.integer("inner")),
        adjoint(call.integer("adjoint")),
        of_slopes(call.integer("of_slopes")) {
    require(orders > 0 && series > 0 && steps > 0 && inner > 0 && series % inner == 0,
            "the sizes of the series are out of range");
    const int64_t count = series * input_length();
    input_stride = call.integer("input_per_order") ? count : 0;
    input = call.array<T>("x", (orders - 1) * input_stride + count);
  }

  FDE_INLINE bool takes_differences() const { return of_slopes && !adjoint; }
  FDE_INLINE int64_t input_length() const { return steps + (adjoint || of_slopes); }
  int64_t output_count() const { return orders * series * (steps + !adjoint); }

  // From one step to the next, in the order of work: the adjoint runs backward in time.
  FDE_INLINE int64_t stride() const { return adjoint ? -inner : inner; }
  // Where a series has its first step in that order. The sum before it, 0, is not a step.
  FDE_INLINE int64_t first_input(int64_t order, int64_t index) const {
    return order * input_stride + origin(index, input_length()) + (adjoint ? steps * inner : 0);
  }
  FDE_INLINE int64_t first_output(int64_t order, int64_t index) const {
    return origin(order * series + index, steps + !adjoint) + (adjoint ? steps - 1 : 1) * inner;
  }

 private:
  FDE_INLINE int64_t origin(int64_t index, int64_t length) const {
    return inner == 1 ? index * length : index / inner * length * inner + index % inner;
  }
};

// A job is one segment of time for one group of series at one order. Where there are too few groups
// to occupy the processor, a first launch leaves the modes of each segment alone in `totals`, and a
// second one, given these, makes the sums.
template <class T>
struct CausalJobs {
  int64_t groups, segments, segment_length;
  bool sums;  // false in the first of two launches
  double* totals = nullptr;
  T* output = nullptr;

  struct Job {
    int64_t order, group, segment;
  };

  CausalJobs() = default;

  // Cuts `length` units of time so that there are about `wanted` jobs, in `most` segments at most.
  CausalJobs(Call& call, const CausalSeries<T>& data, int group_size, int modes, int64_t length,
             int64_t wanted, int64_t most)
      : groups(ceil_div(data.series, group_size)) {
    segment_length =
        ceil_div(length, greater<int64_t>(1, lesser(wanted / (data.orders * groups), most)));
    segments = ceil_div(length, segment_length);
    const int64_t count = data.orders * data.series * (segments - 1) * modes;
    if (segments > 1) totals = call.optional<double>("totals", count);
    sums = segments == 1 || totals;
    if (sums) {
      output = call.output<T>("sums", data.output_count());
    } else {
      totals = call.output<double>("totals", count);
    }
  }

  // Nothing needs the total of the last segment.
  FDE_INLINE int64_t count(int64_t orders) const { return orders * groups * (segments - !sums); }

  // Calls body(job) for this team's run of jobs. Neighbours share an order where they can.
  template <class F>
  FDE_DEVICE void each(const Team& team, int64_t orders, F body) const {
    const int64_t all = count(orders), per_group = segments - !sums;
    const int64_t end = all * (team.task + 1) / team.tasks;
    for (int64_t job = all * team.task / team.tasks; job < end; ++job) {
      body(Job{job / per_group / groups, job / per_group % groups, job % per_group});
    }
  }
};

}  // namespace fdefast
