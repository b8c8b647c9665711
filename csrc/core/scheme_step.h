// One evaluation's worth of a scheme or its adjoint, for an f that has to be called from Python.
#pragma once

#include "core/scheme.h"

namespace fdefast {

// What both directions share. Without `memory`, the call starts a new sequence and allocates it.
template <class T>
struct StepArguments {
  HistoryTables<T> tables;
  int64_t columns, evaluation;
  int stages;
  const int32_t* order_index;
  uint8_t* memory;
  bool starts;

  template <template <class, int> class Direction>
  static StepArguments read(Call& call) {
    const HistoryTables<T> tables(call);
    const int64_t columns = call.integer("columns"), evaluation = call.integer("evaluation");
    const int stages = call.integer("stages");
    require(0 <= evaluation && evaluation < stages * tables.steps, "no such evaluation");
    const int64_t bytes = stages == 2 ? Direction<T, 2>::bytes(tables, columns)
                                      : Direction<T, 1>::bytes(tables, columns);
    uint8_t* memory = call.optional<uint8_t>("memory", bytes);
    return {tables,
            columns,
            evaluation,
            stages,
            call.array<int32_t>("order_index", tables.orders > 1 ? columns : 0),
            memory ? memory : call.output<uint8_t>("memory", bytes),
            !memory};
  }

  Geometry geometry(const Limits& limits) const { return spread(columns, 4096, limits); }

  FDE_DEVICE auto order_of(int64_t column) const {
    return [this, column](int lane) { return order_index[lesser(column + lane, columns - 1)]; };
  }
  // Which state of the solution the evaluation leads to, or 0 for a guess.
  FDE_INLINE int64_t state() const {
    return (evaluation + 1) % stages ? 0 : (evaluation + 1) / stages;
  }
};

template <class T>
struct SchemeStep : StepArguments<T> {
  using Arguments = StepArguments<T>;
  using Arguments::tables, Arguments::columns, Arguments::evaluation;

  static constexpr int kGrowthRows = Scheme<T, 1>::kGrowthRows;

  const T *f, *y0, *drift;
  T *point, *state, *growth;

  explicit SchemeStep(Call& call)
      : Arguments(Arguments::template read<Scheme>(call)),
        f(call.array<T>("f", columns)),
        y0(call.array<T>("y0", this->starts ? columns : 0)),
        drift(call.optional<T>("drift", columns)),
        point(call.array<T>("point", columns)),
        state(Arguments::state() ? call.array<T>("states", (tables.steps + 1) * columns) +
                                       Arguments::state() * columns
                                 : nullptr),
        growth(Arguments::state() == tables.steps ? call.output<T>("growth", kGrowthRows * columns)
                                                  : nullptr) {}

  FDE_DEVICE void operator()(Team& team) const { this->stages == 2 ? run<2>(team) : run<1>(team); }

  template <int Stages>
  FDE_DEVICE void run(Team& team) const {
    team.each_in_launch<T>(columns, [&](int64_t column) {
      const Scheme<T, Stages> scheme(tables, this->memory, columns, column);
      const int64_t count = columns - column;
      if (this->starts) {
        scheme.start(load(y0 + column, count), drift ? load(drift + column, count) : Pack<T>{},
                     this->order_of(column));
      }
      const Pack<T> next = scheme.advance(evaluation, tables.steps, load(f + column, count));
      store(point + column, next, count);
      if (state) store(state + column, next, count);
      for (int which = 0; growth && which < kGrowthRows; ++which) {
        store(growth + which * columns + column, scheme.growth(which), count);
      }
    });
  }
};

template <class T>
struct SchemeStepAdjoint : StepArguments<T> {
  using Arguments = StepArguments<T>;
  using Arguments::tables, Arguments::columns, Arguments::evaluation;
  static constexpr int kTotals = SchemeAdjoint<T, 1>::kTotals;

  const T *f, *point_gradient, *state_gradient;  // each may be null
  T *f_gradient, *totals;

  explicit SchemeStepAdjoint(Call& call)
      : Arguments(Arguments::template read<SchemeAdjoint>(call)),
        f(call.optional<T>("f", columns)),
        point_gradient(call.optional<T>("point_gradient", columns)),
        state_gradient(Arguments::state()
                           ? call.optional<T>("states_gradient", (tables.steps + 1) * columns)
                           : nullptr),
        f_gradient(call.array<T>("f_gradient", columns)),
        totals(evaluation == 0 ? call.output<T>("totals", kTotals * columns) : nullptr) {
    if (state_gradient) state_gradient += Arguments::state() * columns;
  }

  FDE_DEVICE void operator()(Team& team) const { this->stages == 2 ? run<2>(team) : run<1>(team); }

  template <int Stages>
  FDE_DEVICE void run(Team& team) const {
    team.each_in_launch<T>(columns, [&](int64_t column) {
      const SchemeAdjoint<T, Stages> adjoint(tables, this->memory, columns, column);
      const int64_t count = columns - column;
      if (this->starts) adjoint.start(this->order_of(column));
      Pack<T> gradient = point_gradient ? load(point_gradient + column, count) : Pack<T>{};
      if (state_gradient) gradient += load(state_gradient + column, count);
      store(f_gradient + column, adjoint.retreat(evaluation, gradient), count);
      if (f) adjoint.observe(load(f + column, count));
      for (int which = 0; totals && which < kTotals; ++which) {
        store(totals + which * columns + column, adjoint.total(which), count);
      }
    });
  }
};

}  // namespace fdefast
