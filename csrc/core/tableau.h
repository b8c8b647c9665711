// Any explicit scheme as a table of weights, summed directly; and its exact adjoint.
//
// With F_n the value of f at state n, and f_r that of evaluation r, the point of row r is
//   start_r y0 + slope_r drift + first_r F_0 + sum_{n <= r / stages} w[r][n] F_n + newest_r f_r.
// A step costs as much as the steps before it, which for a few steps is less than modes cost.
// What older values add is worked out for a block of steps at once, so they are read seldom.
#pragma once

#include "core/gauge.h"
#include "core/schedule.h"

namespace fdefast {

constexpr int kTableauBlock = 8;  // steps; as many sums stay in registers

// Rows of one value for each column, as seen from one pack of columns.
template <class T>
class Planes {
 public:
  // An odd number of lines keeps a column from falling into one set of the cache.
  FDE_INLINE static int64_t stride(int64_t columns) {
    return (ceil_div(columns, kLine) | 1) * kLine;
  }
  FDE_INLINE static int64_t bytes(int64_t planes, int64_t columns) {
    return (planes * stride(columns) + kAhead) * sizeof(T);
  }

  FDE_DEVICE Planes(uint8_t* memory, int64_t columns, int64_t column)
      : own_(reinterpret_cast<T*>(memory) + column), stride_(stride(columns)) {}

  FDE_DEVICE Pack<T> get(int64_t plane) const { return load(own_ + plane * stride_); }
  FDE_DEVICE void set(int64_t plane, Pack<T> value) const { store(own_ + plane * stride_, value); }

  // For a pass over more planes than the CPU can foresee.
  FDE_DEVICE Pack<T> stream(int64_t plane) const {
    if constexpr (!Team::kOnGpu) prefetch(own_ + plane * stride_ + kAhead);
    return get(plane);
  }

 private:
  static constexpr int kLine = 128 / sizeof(T), kAhead = 2 * kLine;

  T* own_;
  int64_t stride_;
};

template <class T, int Stages>
class TableauScheme;
template <class T>
class TableauAdjoint;

// The method of a loop or a step kernel, as ModeSums in scheme.h is. Stages = 2 stands for any
// above 1.
template <class T>
struct Tableau : Schedule {
  enum Factor { kOfStart, kOfDrift, kOfFirst, kOfNewest, kFactors };
  static constexpr bool kIsTableau = true;

  struct Row {
    int64_t index, n;  // n is its step
    int stage;
  };

  int64_t values;   // of f, at states
  int growth_rows;  // that are gauged: none, as far as the peak or, for "euler" and "pece", all
  bool has_drift;
  const int64_t* offsets;  // w[r] starts at weights + offsets[r]. Rows may overlap.
  const T *factors, *weights;
  const double* times;

  Tableau(Call& call, int64_t)
      : Schedule(call),
        values(ceil_div(evaluations, stages)),
        growth_rows(call.integer("growth_rows")),
        has_drift(call.integer("has_drift")),
        offsets(call.array<int64_t>("offsets", rows)),
        factors(call.array<T>("table", call.integer("table_size"))),
        weights(factors + rows * kFactors),
        times(call.array<double>("times", steps + 1)) {}

  template <int Stages>
  FDE_INLINE unsigned per_step() const {
    return Stages == 1 ? 1 : stages;
  }
  template <int Stages>
  FDE_DEVICE Row row(int64_t index) const {
    const uint32_t n = uint32_t(index) / per_step<Stages>();
    return {index, n, int(index - int64_t(n) * per_step<Stages>())};
  }
  FDE_DEVICE double time(int64_t n) const { return times[n]; }
  FDE_DEVICE T factor(int64_t row, Factor which) const { return factors[row * kFactors + which]; }
  FDE_INLINE int totals() const { return 1 + has_drift; }  // the gradients of y0 and the drift
  FDE_DEVICE int order(int64_t) const { return 0; }

  int64_t forward_bytes(int64_t columns) const {
    return Planes<T>::bytes(TableauScheme<T, 1>::planes(*this), columns);
  }
  int64_t adjoint_bytes(int64_t columns) const {
    return Planes<T>::bytes(rows + kTableauBlock, columns);
  }
  template <int Stages>
  FDE_DEVICE auto forward(uint8_t* memory, int64_t columns, int64_t column) const {
    return TableauScheme<T, Stages>(*this, {memory, columns, column});
  }
  template <int Stages>
  FDE_DEVICE auto adjoint(uint8_t* memory, int64_t columns, int64_t column) const {
    return TableauAdjoint<T>(*this, {memory, columns, column});
  }
};

template <class T, int Stages>
class TableauScheme {
  using V = Pack<T>;
  using Table = Tableau<T>;
  // Then come what older values add to each row of this block, and the values.
  enum Plane { kDrift = kGaugeRows, kBefore, kFar };

 public:
  FDE_INLINE static int64_t planes(const Table& table) {
    return kFar + kTableauBlock * table.stages + table.values;
  }

  FDE_DEVICE TableauScheme(const Table& table, Planes<T> planes)
      : table_(table), planes_(planes), first_value_(kFar + kTableauBlock * table.stages) {}

  template <class F>
  FDE_DEVICE void start(V y0, V drift, F) const {
    // A plane that is never touched costs no memory.
    if (table_.has_drift) planes_.set(kDrift, drift);
    if (!table_.growth_rows) return planes_.set(kStart, y0);
    Gauge<T, Planes<T>>::start(planes_, y0);
    if (table_.growth_rows < kGrowthRows) return;
    planes_.set(kVariation, V{});
    planes_.set(kLastError, V{});
    planes_.set(kDefect, V{});
    planes_.set(kBefore, y0);
  }

  // `f` counts only in the rows that follow an evaluation.
  FDE_DEVICE V advance(typename Table::Row row, V f) const {
    const bool is_evaluated = row.index < table_.evaluations;
    if (is_evaluated && row.stage == 0) planes_.set(first_value_ + row.n, f);
    const int64_t first = row.n / kTableauBlock * kTableauBlock;
    const int phase = (row.n - first) * table_.template per_step<Stages>() + row.stage;
    if (phase == 0 && first > 0) begin_block(*this, row.index, lesser(first, table_.values));
    const T* weights = table_.weights + table_.offsets[row.index];
    V y = first > 0 ? planes_.stream(kFar + phase) : initial_terms(row.index);
    for (int64_t n = first; n < lesser(row.n + 1, table_.values); ++n) {
      y += weights[n] * planes_.stream(first_value_ + n);
    }
    if (row.index >= table_.stages * table_.steps) return y;
    if (Stages == 2 && row.stage > 0) y += table_.factor(row.index, Table::kOfNewest) * f;
    gauge(row, y, f);
    return y;
  }

  FDE_DEVICE V growth(int which) const { return math::abs(planes_.get(which)); }

 private:
  FDE_DEVICE V initial_terms(int64_t row) const {
    V sum = table_.factor(row, Table::kOfFirst) * planes_.get(first_value_);
    if (table_.has_drift) sum += table_.factor(row, Table::kOfDrift) * planes_.get(kDrift);
    return sum + table_.factor(row, Table::kOfStart) * planes_.get(kStart);
  }

  FDE_DEVICE void gauge(typename Table::Row row, V y, V f) const {
    auto gauge = [&] { return Gauge<T, Planes<T>>(planes_, row.n, table_.steps); };
    if (table_.growth_rows < kGrowthRows) {
      if (table_.growth_rows && row.stage + 1 == table_.stages) gauge().note_peak(y);
    } else if (Stages == 1) {
      gauge().euler(y, planes_.get(kBefore));
      planes_.set(kBefore, y);
    } else if (row.stage == 0) {
      const T newest = table_.factor(row.index + 1, Table::kOfNewest);
      gauge().predictor(y, newest * (f - planes_.get(kBefore)));
    } else {
      gauge().corrector(y);
      planes_.set(kBefore, f);
    }
  }

  // Works out what y0, the drift and the `known` values add to the rows from `first` on.
  FDE_OUTLINE static void begin_block(const TableauScheme self, int64_t first, int64_t known) {
    const Table& table = self.table_;
    const Planes<T>& planes = self.planes_;
    const V y0 = planes.get(kStart), drift = table.has_drift ? planes.get(kDrift) : V{};
    const V first_value = planes.get(self.first_value_);
    const int count = lesser<int64_t>(kTableauBlock * table.stages, table.rows - first);
    for (int phase = 0; phase < count; phase += kTableauBlock) {
      V sums[kTableauBlock];
      const T* weights[kTableauBlock];
      FDE_UNROLL
      for (int k = 0; k < kTableauBlock; ++k) {
        weights[k] = table.weights + table.offsets[lesser(first + phase + k, table.rows - 1)];
        sums[k] = V{};
      }
      for (int64_t n = 0; n < known; ++n) {
        const V value = planes.stream(self.first_value_ + n);
        FDE_UNROLL
        for (int k = 0; k < kTableauBlock; ++k) sums[k] += weights[k][n] * value;
      }
      FDE_UNROLL
      for (int k = 0; k < kTableauBlock; ++k) {
        if (phase + k >= count) break;
        const int64_t row = first + phase + k;
        sums[k] += table.factor(row, Table::kOfFirst) * first_value;
        sums[k] += table.factor(row, Table::kOfDrift) * drift;
        planes.set(kFar + phase + k, sums[k] + table.factor(row, Table::kOfStart) * y0);
      }
    }
  }

  const Table& table_;
  const Planes<T> planes_;
  const int64_t first_value_;
};

// Its planes are the gradient of each row's point, then what later rows add to a block of values.
template <class T>
class TableauAdjoint {
  using V = Pack<T>;
  using Table = Tableau<T>;

 public:
  FDE_DEVICE TableauAdjoint(const Table& table, Planes<T> planes)
      : table_(table), planes_(planes) {}

  template <class F>
  FDE_DEVICE void start(F) const {}

  // Takes the gradient of a row's point, for the rows from the last to the first. Gives that of the
  // evaluation before it, if there is one.
  FDE_DEVICE V retreat(typename Table::Row row, V gradient) const {
    planes_.set(row.index, gradient);
    if (row.index >= table_.evaluations) return V{};
    if (row.stage > 0) return table_.factor(row.index, Table::kOfNewest) * gradient;
    const int64_t first = row.n / kTableauBlock * kTableauBlock;
    const int64_t last = lesser(first + kTableauBlock, table_.values) - 1;
    // Only a few rows may follow the last block, and then they are summed with its own.
    const bool has_far = table_.rows > (first + kTableauBlock) * table_.stages;
    const int64_t top = has_far ? last * table_.stages : table_.rows - 1;
    if (has_far && row.n == last) begin_block(*this, first, top + 1);
    V sum = has_far ? planes_.stream(table_.rows + row.n - first) : V{};
    for (int64_t r = top; r >= row.index; --r) {
      sum += table_.weights[table_.offsets[r] + row.n] * planes_.stream(r);
    }
    return row.n == 0 ? sum + total_by(Table::kOfFirst) : sum;
  }

  FDE_DEVICE void observe(V) const {}

  // After the first row. That of y0 lacks what reaches it as point 0.
  FDE_DEVICE V total(int which) const { return total_by(typename Table::Factor(which)); }

 private:
  FDE_DEVICE V total_by(typename Table::Factor which) const {
    V sum{};
    for (int64_t r = 0; r < table_.rows; ++r) {
      if (const T factor = table_.factor(r, which); factor != 0) sum += factor * planes_.stream(r);
    }
    return sum;
  }

  // The weights end in a spare block, so that a last block of values may be short.
  FDE_OUTLINE static void begin_block(const TableauAdjoint self, int64_t first, int64_t from) {
    const Table& table = self.table_;
    V sums[kTableauBlock] = {};
    for (int64_t r = from; r < table.rows; ++r) {
      const V gradient = self.planes_.stream(r);
      const T* weights = table.weights + table.offsets[r] + first;
      FDE_UNROLL
      for (int k = 0; k < kTableauBlock; ++k) sums[k] += weights[k] * gradient;
    }
    FDE_UNROLL
    for (int k = 0; k < kTableauBlock; ++k) {
      if (first + k < table.values) self.planes_.set(table.rows + k, sums[k]);
    }
  }

  const Table& table_;
  const Planes<T> planes_;
};

}  // namespace fdefast
