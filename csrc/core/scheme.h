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
class Scheme : public SchemeMemory<T, Stages, false, 9, 0> {
  using Memory = SchemeMemory<T, Stages, false, 9, 0>;
  using Memory::get, Memory::set, Memory::sum_;
  using V = Pack<T>;
  enum Row { kStart, kEarlyPeak, kPeak, kVariation, kLastError, kDrift, kDefect, kGuess, kCarried };

 public:
  using Memory::Memory;

  // `drift` is h dy0.
  template <class F>
  FDE_DEVICE void start(V y0, V drift, F order_of) const {
    this->clear(order_of);
    set(kStart, y0);
    set(kDrift, drift);
    set(kCarried, y0);
    set(kEarlyPeak, math::abs(y0));
    set(kPeak, math::abs(y0));
  }

  FDE_DEVICE V advance(int64_t evaluation, int64_t steps, V f) const {
    const int64_t n = uint64_t(evaluation) / Stages;
    const bool is_last = n + 1 == steps;
    // Every row is read before any is written, so that on the GPU the loads overlap.
    const V carried = get(kCarried), peak = get(kPeak);
    if (Stages == 2 && (evaluation & 1)) {
      const V correction = sum_.newest(kTrapezoid) * f, y = carried + correction;
      if (n + 2 == steps) set(kLastError, y - get(kGuess));
      if (is_last) {
        const V change = y - get(kGuess) - get(kLastError), defect = math::abs(get(kDefect));
        set(kLastError, select(defect > math::abs(change), defect, change));  // NaN gets through
      }
      set(kCarried, correction);
      note_peak(peak, n, steps, y);
      return y;
    }
    const V base = get(kStart) + T(n + 1) * get(kDrift);
    const V old_defect = get(kDefect), variation = get(kVariation);
    V sums[Stages], defect;
    sum_.push(n, f, sums);
    const V y = base + sums[0];
    if constexpr (Stages == 2) {
      defect = n == 0 ? V{} : sum_.newest(kTrapezoid) * f - carried;
      if (n + 2 >= steps) set(kGuess, y);
      set(kCarried, base + sums[1]);
    } else {
      defect = T(0.5) * (y - carried);
      if (is_last) set(kLastError, defect - old_defect);
      set(kCarried, y);
      note_peak(peak, n, steps, y);
    }
    set(kDefect, defect);
    if (n >= 2) set(kVariation, variation + math::abs(defect - old_defect));
    return y;
  }

  // After the last step: the rows of Growth in fdefast/_solver/growth.py, which defines them.
  static constexpr int kGrowthRows = 5;
  FDE_DEVICE V growth(int row) const { return math::abs(get(row)); }

 private:
  FDE_DEVICE void note_peak(V before, int64_t n, int64_t steps, V y) const {
    const V peak = greater(before, math::abs(y));
    set(kPeak, peak);
    if (n + 1 == steps / 2) set(kEarlyPeak, peak);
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
