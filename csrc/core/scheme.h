// The explicit fixed-step schemes and their exact adjoints, one pack of columns at a time.
//
// Both solve y(t) = y0 + t dy0 + I^a f. With Stages = 1 it is the product rectangle rule ("euler").
// With Stages = 2 that is the predictor, and the product trapezoid rule corrects it ("pece":
// Diethelm, Ford and Freed, 2002). Evaluation e of f is at point e; advancing it gives point e + 1.
// Every Stages-th point is a state of the solution.
#pragma once

#include "core/history.h"

namespace fdefast {

// A history, and beside it some rows of one value for each column.
template <class T, int Stages, bool Adjoint, int Rows, int WideRows>
class SchemeMemory {
 public:
  using Sum = History<T, kRectangle, Stages, Adjoint>;

  FDE_INLINE static int64_t bytes(const HistoryTables<T>& tables, int64_t columns) {
    return ceil_div(columns, kGroup) * kGroupBytes + Sum::bytes(tables, columns);
  }

  FDE_DEVICE SchemeMemory(const HistoryTables<T>& tables, uint8_t* memory, int64_t columns,
                          int64_t column)
      : sum_(tables, memory + ceil_div(uint64_t(columns), kGroup) * kGroupBytes, column) {
    double* group = reinterpret_cast<double*>(memory + uint64_t(column) / kGroup * kGroupBytes);
    const int lane = Team::kOnGpu ? uint64_t(column) % kGroup : 0;
    wide_ = group + lane;
    rows_ = reinterpret_cast<T*>(group + WideRows * kGroup) + lane;
  }

 protected:
  static constexpr int kGroup = Sum::kGroup;
  static constexpr int kGroupBytes = kGroup * (WideRows * sizeof(double) + Rows * sizeof(T));

  template <class F>
  FDE_DEVICE void clear(F order_of) const {
    sum_.reset(order_of);
    for (int row = 0; row < Rows; ++row) set(row, Pack<T>{});
    for (int row = 0; row < WideRows; ++row) clear_totals<T>(wide(row));
  }
  FDE_DEVICE Pack<T> get(int row) const { return load(rows_ + row * kGroup); }
  FDE_DEVICE void set(int row, Pack<T> value) const { store(rows_ + row * kGroup, value); }
  FDE_DEVICE double* wide(int row) const { return wide_ + row * kGroup; }

  Sum sum_;

 private:
  double* wide_;
  T* rows_;
};

template <class T, int Stages>
class Scheme : public SchemeMemory<T, Stages, false, 8, 0> {
  using Memory = SchemeMemory<T, Stages, false, 8, 0>;
  using Memory::get, Memory::set, Memory::sum_;
  using V = Pack<T>;
  enum Row { kAlarm, kAlarmJump, kPeak, kRoughSteps, kStart, kDrift, kGuess, kCarried };

 public:
  using Memory::Memory;

  // `drift` is h dy0.
  template <class F>
  FDE_DEVICE void start(V y0, V drift, F order_of) const {
    this->clear(order_of);
    set(kStart, y0);
    set(kDrift, drift);
    set(kGuess, y0);
    set(kCarried, y0);
    set(kPeak, math::abs(y0));
  }

  FDE_DEVICE V advance(int64_t evaluation, int64_t steps, V f) const {
    const int64_t n = uint64_t(evaluation) / Stages;
    // Every row is read before any is written, so that on the GPU the loads overlap.
    const Watch before{get(kAlarm), get(kPeak), get(kRoughSteps)};
    const V guess = get(kGuess), carried = get(kCarried);
    if (Stages == 2 && (evaluation & 1)) {
      const V y = carried + sum_.newest(kTrapezoid) * f;
      watch(before, n, steps, y, guess - y);
      return y;
    }
    const V base = get(kStart) + T(n + 1) * get(kDrift);
    V sums[Stages];
    sum_.push(n, f, sums);
    const V y = base + sums[0];
    if constexpr (Stages == 2) {
      set(kGuess, y);
      set(kCarried, base + sums[1]);
    } else {
      watch(before, n, steps, y, T(0.5) * (guess - y));
      set(kGuess, y + y - carried);
      set(kCarried, y);
    }
    return y;
  }

  // What there is to know after the last step. kAlarm is 0 if all was calm, NaN if the state is not
  // finite, or else the latest step that looked unstable; kAlarmJump leads from that step's state
  // to the guess at it. kPeak is the largest magnitude, and kRoughSteps the length of the last
  // rough run.
  static constexpr int kFindings = 4;
  FDE_DEVICE V finding(int which) const {
    // A start from rest is often rough, but at a size that the solution then leaves far behind.
    const auto outgrown = math::abs(get(kAlarmJump)) < T(0.05) * get(kPeak);
    return which < kPeak ? get(which) * select(outgrown, V{}, splat(T(1))) : get(which);
  }

 private:
  struct Watch {
    V alarm, peak, rough_steps;
  };

  // A step is rough if it lands far from its guess. Rough forcing does that as well as instability,
  // so the caller probes f before it gives up.
  FDE_DEVICE void watch(const Watch& before, int64_t n, int64_t steps, V y, V jump) const {
    const V peak = greater(before.peak, math::abs(y));
    const V run = select(math::abs(jump) > T(0.1) * peak, before.rough_steps + 1, V{});
    const auto alarmed = run > T(n + 1 == steps ? 0 : 7);
    set(kPeak, peak);
    set(kRoughSteps, run);
    set(kAlarm, select(alarmed, splat(T(n + 1)), before.alarm) + (y - y));
    if (any(alarmed)) set(kAlarmJump, select(alarmed, jump, get(kAlarmJump)));
  }
};

template <class T, int Stages>
class SchemeAdjoint : public SchemeMemory<T, Stages, true, 2, 3> {
  using Memory = SchemeMemory<T, Stages, true, 2, 3>;
  using Memory::get, Memory::set, Memory::wide, Memory::sum_;
  using V = Pack<T>;
  enum Row { kStateGradient, kOrderFactor };

 public:
  using Memory::Memory;
  enum Total { kStart, kDrift, kOrder, kTotals };

  template <class F>
  FDE_DEVICE void start(F order_of) const {
    this->clear(order_of);
  }

  // Takes the gradient of point e + 1, for e counting down; returns that of evaluation e.
  FDE_DEVICE V retreat(int64_t evaluation, V gradient) const {
    const int64_t n = uint64_t(evaluation) / Stages;
    if (Stages == 2 && (evaluation & 1)) {
      set(kStateGradient, gradient);
      set(kOrderFactor, sum_.newest(kTrapezoid, true) * gradient);
      return sum_.newest(kTrapezoid) * gradient;
    }
    V gradients[Stages] = {gradient}, sums[2];
    if constexpr (Stages == 2) gradient += gradients[1] = get(kStateGradient);
    sum_.pull(n, gradients, sums);
    accumulate(wide(kStart), 1, gradient);
    accumulate(wide(kDrift), 1, T(n + 1) * gradient);
    set(kOrderFactor, sums[1]);
    return sums[0];
  }

  // Takes the value of the evaluation just retreated from, for the order's gradient.
  FDE_DEVICE void observe(V f) const { accumulate(wide(kOrder), 1, get(kOrderFactor) * f); }

  // The gradient so far; that of y0 lacks what reaches it as point 0.
  FDE_DEVICE V total(int which) const { return accumulate(wide(which), 1, V{}); }
};

}  // namespace fdefast
