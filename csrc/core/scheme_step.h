// One row of a scheme or its adjoint, for an f that is evaluated between the launches.
#pragma once

#include "core/gauge.h"

namespace fdefast {

// What both directions share. Without `memory`, the call starts a new sequence and allocates it.
template <class T, class Method>
struct StepArguments {
  int64_t columns, row;
  Method method;
  uint8_t* memory;
  bool starts;

  StepArguments(Call& call, bool is_adjoint)
      : columns(call.integer("columns")), row(call.integer("row")), method(call, columns) {
    require(0 <= row && row < method.rows, "no such row");
    const int64_t bytes =
        is_adjoint ? method.adjoint_bytes(columns) : method.forward_bytes(columns);
    memory = call.optional<uint8_t>("memory", bytes);
    starts = !memory;
    if (starts) memory = call.output<uint8_t>("memory", bytes);
  }

  Geometry geometry(const Limits& limits) const { return spread(columns, 4096, limits); }

  FDE_DEVICE auto order_of(int64_t column) const {
    return [this, column](int lane) { return method.order(lesser(column + lane, columns - 1)); };
  }
  // The row's place in an array like the outputs, or null.
  template <class U>
  FDE_DEVICE U* output_in(U* outputs) const {
    const int64_t slot = method.slot(row, method.stages);
    return outputs && slot >= 0 ? outputs + slot * columns : nullptr;
  }
};

template <class T, class Method>
struct SchemeStep : StepArguments<T, Method> {
  using Arguments = StepArguments<T, Method>;
  using Arguments::method, Arguments::columns, Arguments::row;

  const T *f, *y0, *drift;
  T *point, *states, *growth;

  explicit SchemeStep(Call& call)
      : Arguments(call, false),
        f(call.array<T>("f", row < method.evaluations ? columns : 0)),
        y0(call.array<T>("y0", this->starts ? columns : 0)),
        drift(call.optional<T>("drift", columns)),
        point(call.optional<T>("point", columns)),
        states(call.array<T>("states", method.outputs * columns)),
        growth(row + 1 == method.rows ? call.output<T>("growth", method.growth_rows * columns)
                                      : nullptr) {}

  FDE_DEVICE void operator()(Team& team) const { method.stages > 1 ? run<2>(team) : run<1>(team); }

  template <int Stages>
  FDE_DEVICE void run(Team& team) const {
    const auto own = method.template row<Stages>(row);
    T* const state = this->output_in(states);
    team.each_in_launch<T>(columns, [&](int64_t column) {
      const auto scheme = method.template forward<Stages>(this->memory, columns, column);
      const int64_t count = columns - column;
      if (this->starts) {
        scheme.start(load(y0 + column, count), drift ? load(drift + column, count) : Pack<T>{},
                     this->order_of(column));
      }
      const Pack<T> next = scheme.advance(own, f ? load(f + column, count) : Pack<T>{});
      if (point) store(point + column, next, count);
      if (state) store(state + column, next, count);
      for (int which = 0; growth && which < method.growth_rows; ++which) {
        store(growth + which * columns + column, scheme.growth(which), count);
      }
    });
  }
};

template <class T, class Method>
struct SchemeStepAdjoint : StepArguments<T, Method> {
  using Arguments = StepArguments<T, Method>;
  using Arguments::method, Arguments::columns, Arguments::row;

  const T *f, *point_gradient, *states_gradient;  // each may be null
  T *f_gradient, *totals;

  explicit SchemeStepAdjoint(Call& call)
      : Arguments(call, true),
        f(call.optional<T>("f", columns)),
        point_gradient(call.optional<T>("point_gradient", columns)),
        states_gradient(call.optional<T>("states_gradient", method.outputs * columns)),
        f_gradient(call.array<T>("f_gradient", row < method.evaluations ? columns : 0)),
        totals(row == 0 ? call.output<T>("totals", method.totals() * columns) : nullptr) {}

  FDE_DEVICE void operator()(Team& team) const { method.stages > 1 ? run<2>(team) : run<1>(team); }

  template <int Stages>
  FDE_DEVICE void run(Team& team) const {
    const auto own = method.template row<Stages>(row);
    const T* const state_gradient = this->output_in(states_gradient);
    team.each_in_launch<T>(columns, [&](int64_t column) {
      const auto adjoint = method.template adjoint<Stages>(this->memory, columns, column);
      const int64_t count = columns - column;
      if (this->starts) adjoint.start(this->order_of(column));
      Pack<T> gradient = point_gradient ? load(point_gradient + column, count) : Pack<T>{};
      if (state_gradient) gradient += load(state_gradient + column, count);
      const Pack<T> of_f = adjoint.retreat(own, gradient);
      if (f_gradient) store(f_gradient + column, of_f, count);
      if (f) adjoint.observe(load(f + column, count));
      for (int which = 0; totals && which < method.totals(); ++which) {
        store(totals + which * columns + column, adjoint.total(which), count);
      }
    });
  }
};

}  // namespace fdefast
