// A whole fixed-step solve of a recorded f in one launch, and its adjoint in another.
#pragma once

#include "core/gauge.h"
#include "core/hat_gates.h"
#include "core/history.h"
#include "core/tiled_program.h"

namespace fdefast {

// What both directions share. Each evaluation leaves the program's saved registers on a tape. In a
// large solve that is the state alone, and the reverse program works out the rest again.
// The Method is ModeSums (scheme.h) or Tableau (tableau.h).
template <class T, class Method>
struct FixedStepLoop {
  TiledProgram<T> program;
  int64_t batch;
  int width, columns;
  Method method;
  int64_t steps, evaluations;
  bool by_evaluation;  // each has its own input, which otherwise goes with the point of the grid
  int64_t input_count, input_stride;
  const T* inputs;  // (1 or batch, input_count, inputs)
  T* tape;          // (tiles, evaluations, saved_count); null if there will be no adjoint
  Arena arena;
  Arena::Place spare, scheme_memory;

  explicit FixedStepLoop(Call& call)
      : program(call),
        batch(program.batch),
        width(program.state_width),
        columns(width * program.tile),
        method(call, batch * width),
        steps(method.steps),
        evaluations(method.evaluations),
        by_evaluation(call.integer("inputs_by_evaluation")),
        input_count(by_evaluation ? evaluations : steps + 1),
        input_stride(call.integer("input_rows") > 1 ? input_count * program.input_width : 0),
        inputs(call.array<T>("inputs",
                             (batch - 1) * input_stride + input_count * program.input_width)),
        tape(call.optional<T>("tape",
                              ceil_div(batch, program.tile) * evaluations * program.saved_count)),
        arena(program.shared_budget),
        spare(take<T>(columns)) {
    program.claim(arena);
  }

  Geometry geometry(const Limits&) const { return program.geometry(arena); }

  template <class U>
  Arena::Place take(int64_t count) {
    return arena.take(round_up(count, kLanes<T>) * sizeof(U));
  }

  FDE_DEVICE void set_time(const Team& team, const Tile<T>& tile, T* registers, int64_t n,
                           int64_t e) const {
    if (program.time >= 0) {
      const Pack<T> t = splat(T(method.time(n)));
      team.each<T>(tile.size, [&](int i) { store(registers + program.time + i, t); });
    }
    if (const int count = program.input_width; program.inputs >= 0) {
      const T* from = inputs + (by_evaluation ? e : n) * count;
      tile.read(team, registers + program.inputs, from, input_stride, count);
    }
  }

  // Often enough for Ctrl-C; a look at the clock costs as much as evaluating a small f.
  FDE_DEVICE bool polls_at(int64_t e) const {
    return (e & (program.register_count + program.matrix_count < 100000 ? 255 : 3)) == 0;
  }

  FDE_DEVICE T* tape_of(const Tile<T>& tile) const {
    return tape + tile.first / tile.size * evaluations * program.saved_count;
  }

  FDE_DEVICE static void copy(const Team& team, T* to, const T* from, int count) {
    team.each<T>(count, [&](int i) { store(to + i, load(from + i, count - i), count - i); });
  }

  FDE_DEVICE auto order_of(const Tile<T>& tile, int column) const {
    return
        [this, &tile, column](int lane) { return method.order(tile.source(column + lane, width)); };
  }

  // Writes value(column) to plane `plane` of a (planes, batch, width) array.
  template <class F>
  FDE_DEVICE void write_plane(const Team& team, const Tile<T>& tile, T* to, int64_t plane,
                              F value) const {
    T* values = spare.in<T>(team);
    team.each<T>(columns, [&](int i) { store(values + i, value(i)); });
    tile.write(team, to + plane * batch * width, width, values, width);
  }
};

template <class T, class Method>
struct FixedStepSolve : FixedStepLoop<T, Method> {
  using Loop = FixedStepLoop<T, Method>;
  using Loop::program, Loop::method, Loop::batch, Loop::evaluations, Loop::width, Loop::columns;

  const T *y0, *drift;
  T* states;  // (batch, outputs, width)
  T* growth;  // (growth_rows, batch, width)
  int gate_count;
  const int64_t* gates;  // where each starts in the saved registers, and its size

  explicit FixedStepSolve(Call& call)
      : Loop(call),
        y0(call.array<T>("y0", batch * width)),
        drift(call.optional<T>("drift", batch * width)),
        states(call.array<T>("states", batch * method.outputs * width)),
        growth(call.output<T>("growth", method.growth_rows * batch * width)),
        gate_count(Method::kIsTableau ? call.integer("gate_count") : 0),
        gates(call.array<int64_t>("gates", 2 * gate_count)) {
    require(!gate_count || (this->tape && evaluations == method.steps + 1),
            "gates need every node");
    this->scheme_memory = this->arena.take(method.forward_bytes(columns));
  }

  FDE_DEVICE void operator()(Team& team) const {
    const Machine<T> machine = program.set_up(team, nullptr);
    program.each_tile(team, machine, [&](const Tile<T>& tile, auto proceed) {
      return method.stages > 1 ? run<2>(team, machine, tile, proceed)
                               : run<1>(team, machine, tile, proceed);
    });
  }

  template <int Stages, class Proceed>
  FDE_OUTLINE_ON_CPU bool run(const Team& team, const Machine<T>& machine, const Tile<T>& tile,
                              Proceed proceed) const {
    T *state = machine.registers + program.state, *spare = this->spare.template in<T>(team);
    const T* value = machine.registers + program.value;
    uint8_t* memory = this->scheme_memory.template in<uint8_t>(team);
    auto scheme = [&](int i) { return method.template forward<Stages>(memory, columns, i); };
    const unsigned stages = method.template per_step<Stages>();
    const int64_t rows = method.rows, stride = method.outputs * width;

    tile.read(team, state, y0, width, width);
    if (drift) tile.read(team, spare, drift, width, width);
    team.each<T>(columns, [&](int i) {
      scheme(i).start(load(state + i), drift ? load(spare + i) : Pack<T>{},
                      this->order_of(tile, i));
    });
    tile.write(team, states, stride, state, width);
    T* const tape = this->tape ? this->tape_of(tile) : nullptr;
    const int saved_count = program.saved_count;
    for (int64_t e = 0; e < rows; ++e) {
      const int64_t slot = method.slot(e, stages);
      if (this->polls_at(e) && !proceed(double(e) / double(rows))) return false;
      if (!Method::kIsTableau || e < evaluations) {
        if (stages == 1 || uint64_t(e) % stages == 1 || e == 0 || this->by_evaluation)
          this->set_time(team, tile, machine.registers, uint64_t(e + stages - 1) / stages, e);
        Machine<T>::run(machine, team, e & 1);
        if (tape)
          Loop::copy(team, tape + e * saved_count, machine.registers + program.saved, saved_count);
      }
      const auto row = method.template row<Stages>(e);
      team.each<T>(columns, [&](int i) {
        store(state + i, scheme(i).advance(row, first_lanes(load(value + i), columns - i)));
      });
      if (slot < 0) continue;
      tile.write(team, states + slot * width, stride, state, width);
      tile.expect(states + (slot + 1) * width, stride, width);
    }
    if constexpr (Method::kIsTableau) {
      if (gate_count) team.sync();
      for (int gate = 0; gate < gate_count; ++gate) {
        const int size = gates[2 * gate + 1];
        team.each<T>(size, [&](int i) {
          margins_to_hat_gates(tape + gates[2 * gate] + i, size - i, saved_count, method.times,
                               method.steps);
        });
      }
    }
    for (int which = 0; which < method.growth_rows; ++which) {
      this->write_plane(team, tile, growth, which, [&](int i) { return scheme(i).growth(which); });
    }
    return true;
  }
};

template <class T, class Method>
struct FixedStepAdjoint : FixedStepLoop<T, Method> {
  using Loop = FixedStepLoop<T, Method>;
  using Loop::by_evaluation, Loop::input_count;
  using Loop::program, Loop::method, Loop::batch, Loop::width, Loop::columns;
  static constexpr int kLongestSum = 256;

  const T* states_gradient;
  int64_t gradient_count;
  double* gradients;      // (tasks, gradient_count): each task's share for the matrices
  T* totals;              // (totals, batch, width)
  T* inputs_gradient;     // (batch, input_count, inputs)
  T* constants_gradient;  // (batch, constants)
  // Where a tableau needs its gradient: (rows, batch, width) and (evaluations, batch, width).
  T *point_gradients, *values;
  Arena::Place input_sums, constant_sums;

  explicit FixedStepAdjoint(Call& call)
      : Loop(call),
        states_gradient(call.array<T>("states_gradient", batch * method.outputs * width)),
        gradient_count(call.integer("gradient_count") + kLanes<T>),
        gradients(call.output<double>("gradients", program.tasks * gradient_count)),
        totals(call.output<T>("totals", method.totals() * batch * width)),
        inputs_gradient(
            program.input_gradient < 0
                ? nullptr
                : call.output<T>("inputs_gradient", batch * input_count * program.input_width)),
        constants_gradient(
            program.constant_gradient < 0
                ? nullptr
                : call.output<T>("constants_gradient", batch * program.learnt_width)),
        point_gradients(call.optional<T>("point_gradients", method.rows * batch * width)),
        values(call.array<T>("values", point_gradients ? method.evaluations * batch * width : 0)),
        input_sums(
            this->template take<T>(inputs_gradient ? program.input_width * program.tile : 0)),
        constant_sums(this->template take<double>(
            constants_gradient ? program.learnt_width * program.tile : 0)) {
    require(this->tape, "missing array tape");
    this->scheme_memory = this->arena.take(method.adjoint_bytes(columns));
  }

  FDE_DEVICE void operator()(Team& team) const {
    double* own = gradients + team.task * gradient_count;
    for (int64_t i = team.rank; i < gradient_count; i += team.size) own[i] = 0;
    const Machine<T> machine = program.set_up(team, own);
    program.each_tile(team, machine, [&](const Tile<T>& tile, auto proceed) {
      return method.stages > 1 ? run<2>(team, machine, tile, proceed)
                               : run<1>(team, machine, tile, proceed);
    });
  }

  template <int Stages, class Proceed>
  FDE_OUTLINE_ON_CPU bool run(const Team& team, const Machine<T>& machine, const Tile<T>& tile,
                              Proceed proceed) const {
    using V = Pack<T>;
    T *registers = machine.registers, *spare = this->spare.template in<T>(team);
    T *point_gradient = registers + program.state_gradient, *input_sum = input_sums.in<T>(team);
    double* constant_sum = constant_sums.in<double>(team);
    uint8_t* memory = this->scheme_memory.template in<uint8_t>(team);
    auto adjoint = [&](int i) { return method.template adjoint<Stages>(memory, columns, i); };
    auto valid = [&](const T* from, int i) { return first_lanes(load(from + i), columns - i); };
    const int input_columns = inputs_gradient ? program.input_width * tile.size : 0;
    const int constant_columns = constants_gradient ? program.learnt_width * tile.size : 0;
    const unsigned stages = method.template per_step<Stages>();
    const int64_t last = this->evaluations - 1, rows = method.rows, stride = method.outputs * width;

    auto finish_inputs = [&](int64_t n) {
      if (!inputs_gradient || n >= input_count) return;
      const int count = program.input_width;
      tile.write(team, inputs_gradient + n * count, input_count * count, input_sum, count);
      team.each<T>(input_columns, [&](int i) { store(input_sum + i, V{}); });
    };

    team.each<T>(columns, [&](int i) { adjoint(i).start(this->order_of(tile, i)); });
    team.each<T>(input_columns, [&](int i) { store(input_sum + i, V{}); });
    team.each<T>(constant_columns, [&](int i) { clear_totals<T>(constant_sum + i); });
    const T* tape = this->tape_of(tile);
    int waiting = 0;
    for (int64_t e = rows - 1; e >= 0; --e) {
      if (this->polls_at(e) && !proceed(double(rows - 1 - e) / double(rows))) return false;
      const bool is_guess = uint64_t(e) % stages;
      const int64_t n = uint64_t(e + stages - 1) / stages, slot = method.slot(e, stages);
      if (slot >= 0) {
        tile.read(team, spare, states_gradient + slot * width, stride, width, true);
        tile.expect(states_gradient + (slot - 1) * width, stride, width);
      }
      const bool keeps = Method::kIsTableau && point_gradients;
      const auto row = method.template row<Stages>(e);
      team.each<T>(columns, [&](int i) {
        V gradient = e < last ? valid(point_gradient, i) : V{};
        if (slot >= 0) gradient += load(spare + i);
        if (keeps) store(spare + i, gradient);
        store(registers + program.seed + i, adjoint(i).retreat(row, gradient));
      });
      if (keeps) tile.write(team, point_gradients + e * batch * width, width, spare, width);
      if (e > last) continue;
      const bool is_new = !is_guess || by_evaluation;
      if (is_new) finish_inputs((by_evaluation ? e : n) + 1);
      if (is_new || e == last) this->set_time(team, tile, registers, n, e);
      team.sync();  // the span's members are not those of the registers in it
      Loop::copy(team, registers + program.saved, tape + e * program.saved_count,
                 program.saved_count);

      if ((Team::kOnGpu || tile.size > 1) && e > 1) {
        team.each<T>(program.saved_count,
                     [&](int i) { prefetch(tape + (e - 1) * program.saved_count + i); });
      }

      Machine<T>::run(machine, team, waiting);
      if (++waiting == program.stash_evaluations || e == 0) {
        // Sums in the state's precision stay short.
        Machine<T>::flush(machine, team, waiting, e % kLongestSum < waiting);
        waiting = 0;
      }
      if (program.value >= 0) {
        team.each<T>(columns,
                     [&](int i) { adjoint(i).observe(valid(registers + program.value, i)); });
        if (Method::kIsTableau && values)
          tile.write(team, values + e * batch * width, width, registers + program.value, width);
      }
      team.each<T>(input_columns, [&](int i) {
        store(input_sum + i, load(input_sum + i) + load(registers + program.input_gradient + i));
      });
      team.each<T>(constant_columns, [&](int i) {
        accumulate(constant_sum + i, 1, load(registers + program.constant_gradient + i));
      });
    }
    finish_inputs(0);

    tile.read(team, spare, states_gradient, stride, width, true);
    for (int which = 0; which < method.totals(); ++which) {
      this->write_plane(team, tile, totals, which, [&](int i) {
        const V total = adjoint(i).total(which);
        return which == 0 ? total + load(spare + i) + load(point_gradient + i) : total;
      });
    }
    if (constants_gradient) {
      T* rounded = registers + program.constant_gradient;
      team.each<T>(constant_columns,
                   [&](int i) { store(rounded + i, accumulate(constant_sum + i, 1, V{})); });
      tile.write(team, constants_gradient, program.learnt_width, rounded, program.learnt_width);
    }
    return true;
  }
};

}  // namespace fdefast
