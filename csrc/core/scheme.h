// "euler" and "pece" with their history as modes, and their exact adjoints, one pack at a time.
//
// Both solve y(t) = y0 + t dy0 + I^a f. With Stages = 1 it is the product rectangle rule ("euler").
// With Stages = 2 that is the predictor, and the product trapezoid rule corrects it ("pece":
// Diethelm, Ford and Freed, 2002). Evaluation e of f is at point e; advancing it gives point e + 1.
// Every Stages-th point is a state of the solution.
#pragma once

#include "core/gauge.h"
#include "core/history.h"
#include "core/schedule.h"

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

  FDE_DEVICE Pack<T> get(int row) const { return load(rows_ + row * kGroup); }
  FDE_DEVICE void set(int row, Pack<T> value) const { store(rows_ + row * kGroup, value); }

 protected:
  static constexpr int kGroup = Sum::kGroup;
  static constexpr int kGroupBytes = kGroup * (WideRows * sizeof(double) + Rows * sizeof(T));

  template <class F>
  FDE_DEVICE void clear(F order_of) const {
    sum_.reset(order_of);
    for (int row = 0; row < Rows; ++row) set(row, Pack<T>{});
    for (int row = 0; row < WideRows; ++row) clear_totals<T>(wide(row));
  }
  FDE_DEVICE double* wide(int row) const { return wide_ + row * kGroup; }

  Sum sum_;

 private:
  double* wide_;
  T* rows_;
};

struct ModesRow {
  int64_t evaluation, steps;
};

template <class T, int Stages>
class Scheme : public SchemeMemory<T, Stages, false, kGaugeRows + 2, 0> {
  using Memory = SchemeMemory<T, Stages, false, kGaugeRows + 2, 0>;
  using Memory::get, Memory::set, Memory::sum_;
  using V = Pack<T>;
  enum Row { kDrift = kGaugeRows, kCarried };

 public:
  using Memory::Memory;

  // `drift` is h dy0.
  template <class F>
  FDE_DEVICE void start(V y0, V drift, F order_of) const {
    this->clear(order_of);
    Gauge<T, Memory>::start(*this, y0);
    set(kDrift, drift);
    set(kCarried, y0);
  }

  FDE_DEVICE V advance(ModesRow row, V f) const {
    const int64_t n = uint64_t(row.evaluation) / Stages;
    const V carried = get(kCarried);
    const Gauge<T, Memory> gauge(*this, n, row.steps);
    if (Stages == 2 && (row.evaluation & 1)) {
      const V correction = sum_.newest(kTrapezoid) * f, y = carried + correction;
      gauge.corrector(y);
      set(kCarried, correction);
      return y;
    }
    const V base = get(kStart) + T(n + 1) * get(kDrift);
    V sums[Stages];
    sum_.push(n, f, sums);
    const V y = base + sums[0];
    if constexpr (Stages == 2) {
      gauge.predictor(y, sum_.newest(kTrapezoid) * f - carried);
      set(kCarried, base + sums[1]);
    } else {
      gauge.euler(y, carried);
      set(kCarried, y);
    }
    return y;
  }

  // After the last step.
  FDE_DEVICE V growth(int row) const { return math::abs(get(row)); }
};

template <class T, int Stages>
class SchemeAdjoint : public SchemeMemory<T, Stages, true, 2, 3> {
  using Memory = SchemeMemory<T, Stages, true, 2, 3>;
  using Memory::get, Memory::set, Memory::wide, Memory::sum_;
  using V = Pack<T>;
  enum Row { kStateGradient, kOrderFactor };

 public:
  using Memory::Memory;
  enum Total { kOfStart, kOfDrift, kOfOrder, kTotals };

  template <class F>
  FDE_DEVICE void start(F order_of) const {
    this->clear(order_of);
  }

  // Takes the gradient of point e + 1, for e counting down; returns that of evaluation e.
  FDE_DEVICE V retreat(ModesRow row, V gradient) const {
    const int64_t evaluation = row.evaluation;
    const int64_t n = uint64_t(evaluation) / Stages;
    if (Stages == 2 && (evaluation & 1)) {
      set(kStateGradient, gradient);
      set(kOrderFactor, sum_.newest(kTrapezoid, true) * gradient);
      return sum_.newest(kTrapezoid) * gradient;
    }
    V gradients[Stages] = {gradient}, sums[2];
    if constexpr (Stages == 2) gradient += gradients[1] = get(kStateGradient);
    sum_.pull(n, gradients, sums);
    accumulate(wide(kOfStart), 1, gradient);
    accumulate(wide(kOfDrift), 1, T(n + 1) * gradient);
    set(kOrderFactor, sums[1]);
    return sums[0];
  }

  // Takes the value of the evaluation just retreated from, for the order's gradient.
  FDE_DEVICE void observe(V f) const { accumulate(wide(kOfOrder), 1, get(kOrderFactor) * f); }

  // The gradient so far; that of y0 lacks what reaches it as point 0.
  FDE_DEVICE V total(int which) const { return accumulate(wide(which), 1, V{}); }
};

// The method of a loop or a step kernel: even steps, and an order for each column if need be.
template <class T>
struct ModeSums : Schedule {
  static constexpr int growth_rows = kGrowthRows;
  static constexpr bool kIsTableau = false;

  HistoryTables<T> tables;
  double t0, h;
  const int32_t* order_index;

  ModeSums(Call& call, int64_t columns)
      : Schedule(call),
        tables(call),
        t0(call.real("t0")),
        h(call.real("h")),
        order_index(call.array<int32_t>("order_index", tables.orders > 1 ? columns : 0)) {
    require(stages <= 2 && rows == stages * steps && evaluations == rows, "not euler or pece");
  }

  template <int Stages>
  FDE_INLINE static constexpr unsigned per_step() {
    return Stages;
  }
  template <int Stages>
  FDE_DEVICE ModesRow row(int64_t index) const {
    return {index, steps};
  }
  FDE_DEVICE double time(int64_t n) const { return t0 + rounded_product(h, double(n)); }
  FDE_INLINE static constexpr int totals() { return SchemeAdjoint<T, 1>::kTotals; }
  FDE_DEVICE int order(int64_t column) const { return order_index[column]; }

  int64_t forward_bytes(int64_t columns) const {
    return (stages == 2 ? Scheme<T, 2>::bytes : Scheme<T, 1>::bytes)(tables, columns);
  }
  int64_t adjoint_bytes(int64_t columns) const {
    return (stages == 2 ? SchemeAdjoint<T, 2>::bytes : SchemeAdjoint<T, 1>::bytes)(tables, columns);
  }
  template <int Stages>
  FDE_DEVICE auto forward(uint8_t* memory, int64_t columns, int64_t column) const {
    return Scheme<T, Stages>(tables, memory, columns, column);
  }
  template <int Stages>
  FDE_DEVICE auto adjoint(uint8_t* memory, int64_t columns, int64_t column) const {
    return SchemeAdjoint<T, Stages>(tables, memory, columns, column);
  }
};

}  // namespace fdefast
