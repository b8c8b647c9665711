// A whole fixed-step solve of a recorded f in one launch, and its adjoint in another.
#pragma once

#include "core/scheme.h"
#include "core/tiled_program.h"

namespace fdefast {

// What both directions share. Each evaluation leaves the program's saved registers on a tape. In a
// large solve that is the state alone, and the reverse program works out the rest again.
template <class T>
struct FixedStepLoop {
  TiledProgram<T> program;
  HistoryTables<T> tables;
  int64_t batch, steps;
  int stages, width, columns;
  double t0, h;
  const int32_t* order_index;
  int64_t input_stride;
  const T* inputs;  // (1 or batch, steps + 1, inputs)
  T* tape;          // (tiles, evaluations, saved_count); null if there will be no adjoint
  Arena arena;
  Arena::Place spare, scheme_memory;

  explicit FixedStepLoop(Call& call)
      : program(call),
        tables(call),
        batch(program.batch),
        steps(tables.steps),
        stages(call.integer("stages")),
        width(program.state_width),
        columns(width * program.tile),
        t0(call.real("t0")),
        h(call.real("h")),
        order_index(call.array<int32_t>("order_index", tables.orders > 1 ? batch * width : 0)),
        input_stride(call.integer("input_rows") > 1 ? (steps + 1) * program.input_width : 0),
        inputs(call.array<T>("inputs",
                             (batch - 1) * input_stride + (steps + 1) * program.input_width)),
        tape(call.optional<T>(
            "tape", ceil_div(batch, program.tile) * steps * stages * program.saved_count)),
        arena(program.shared_budget),
        spare(take<T>(columns)) {
    program.claim(arena);
  }

  Geometry geometry(const Limits&) const { return program.geometry(arena); }

  template <class U>
  Arena::Place take(int64_t count) {
    return arena.take(round_up(count, kLanes<T>) * sizeof(U));
  }

  FDE_DEVICE void set_time(const Team& team, const Tile<T>& tile, T* registers, int64_t n) const {
    if (program.time >= 0) {
      const Pack<T> t = splat(T(t0 + rounded_product(h, double(n))));
      team.each<T>(tile.size, [&](int i) { store(registers + program.time + i, t); });
    }
    if (const int count = program.input_width; program.inputs >= 0) {
      tile.read(team, registers + program.inputs, inputs + n * count, input_stride, count);
    }
  }

  // Often enough for Ctrl-C; a look at the clock costs as much as evaluating a small f.
  FDE_DEVICE bool polls_at(int64_t e) const {
    return (e & (program.register_count + program.matrix_count < 100000 ? 255 : 3)) == 0;
  }

  FDE_DEVICE T* tape_of(const Tile<T>& tile) const {
    return tape + tile.first / tile.size * steps * stages * program.saved_count;
  }

  FDE_DEVICE static void copy(const Team& team, T* to, const T* from, int count) {
    team.each<T>(count, [&](int i) { store(to + i, load(from + i, count - i), count - i); });
  }

  FDE_DEVICE auto order_of(const Tile<T>& tile, int column) const {
    return
        [this, &tile, column](int lane) { return order_index[tile.source(column + lane, width)]; };
  }

  // Writes value(column) to plane `plane` of a (planes, batch, width) array.
  template <class F>
  FDE_DEVICE void write_plane(const Team& team, const Tile<T>& tile, T* to, int plane,
                              F value) const {
    T* values = spare.in<T>(team);
    team.each<T>(columns, [&](int i) { store(values + i, value(i)); });
    tile.write(team, to + plane * batch * width, width, values, width);
  }
};

template <class T>
struct FixedStepSolve : FixedStepLoop<T> {
  using Loop = FixedStepLoop<T>;
  using Loop::program, Loop::tables, Loop::batch, Loop::steps, Loop::width, Loop::columns;

  static constexpr int kGrowthRows = Scheme<T, 1>::kGrowthRows;

  const T *y0, *drift;
  T* states;  // (batch, steps + 1, width)
  T* growth;  // (kGrowthRows, batch, width)

  explicit FixedStepSolve(Call& call)
      : Loop(call),
        y0(call.array<T>("y0", batch * width)),
        drift(call.optional<T>("drift", batch * width)),
        states(call.array<T>("states", batch * (steps + 1) * width)),
        growth(call.output<T>("growth", kGrowthRows * batch * width)) {
    this->scheme_memory =
        this->arena.take(this->stages == 2 ? Scheme<T, 2>::bytes(tables, columns)
                                           : Scheme<T, 1>::bytes(tables, columns));
  }

  FDE_DEVICE void operator()(Team& team) const {
    const Machine<T> machine = program.set_up(team, nullptr);
    program.each_tile(team, machine, [&](const Tile<T>& tile, auto proceed) {
      return this->stages == 2 ? run<2>(team, machine, tile, proceed)
                               : run<1>(team, machine, tile, proceed);
    });
  }

  template <int Stages, class Proceed>
  FDE_OUTLINE_ON_CPU bool run(const Team& team, const Machine<T>& machine, const Tile<T>& tile,
                              Proceed proceed) const {
    T *state = machine.registers + program.state, *spare = this->spare.template in<T>(team);
    const T* value = machine.registers + program.value;
    uint8_t* memory = this->scheme_memory.template in<uint8_t>(team);
    auto scheme = [&](int column) { return Scheme<T, Stages>(tables, memory, columns, column); };

    tile.read(team, state, y0, width, width);
    if (drift) tile.read(team, spare, drift, width, width);
    team.each<T>(columns, [&](int i) {
      scheme(i).start(load(state + i), drift ? load(spare + i) : Pack<T>{},
                      this->order_of(tile, i));
    });
    T* const tape = this->tape ? this->tape_of(tile) : nullptr;
    const int saved_count = program.saved_count;
    for (int64_t e = 0;; ++e) {
      const bool is_guess = e & (Stages - 1);
      if (!is_guess)
        tile.write(team, states + uint64_t(e) / Stages * width, (steps + 1) * width, state, width);
      if (e == Stages * steps) break;
      if (this->polls_at(e) && !proceed(double(e) / double(Stages * steps))) return false;
      if (Stages == 1 || is_guess || e == 0)
        this->set_time(team, tile, machine.registers, uint64_t(e + Stages - 1) / Stages);
      Machine<T>::run(machine, team, e & 1);
      if (!is_guess) tile.expect(states + (e / Stages + 1) * width, (steps + 1) * width, width);
      if (tape)
        Loop::copy(team, tape + e * saved_count, machine.registers + program.saved, saved_count);
      team.each<T>(columns, [&](int i) {
        store(state + i, scheme(i).advance(e, steps, first_lanes(load(value + i), columns - i)));
      });
    }
    for (int which = 0; which < kGrowthRows; ++which) {
      this->write_plane(team, tile, growth, which, [&](int i) { return scheme(i).growth(which); });
    }
    return true;
  }
};

template <class T>
struct FixedStepAdjoint : FixedStepLoop<T> {
  using Loop = FixedStepLoop<T>;
  using Loop::program, Loop::tables, Loop::batch, Loop::steps, Loop::width, Loop::columns;
  static constexpr int kTotals = SchemeAdjoint<T, 1>::kTotals, kLongestSum = 256;

  const T* states_gradient;
  int64_t gradient_count;
  double* gradients;      // (tasks, gradient_count): each task's share for the matrices
  T* totals;              // (kTotals, batch, width)
  T* inputs_gradient;     // (batch, steps + 1, inputs)
  T* constants_gradient;  // (batch, constants)
  Arena::Place input_sums, constant_sums;

  explicit FixedStepAdjoint(Call& call)
      : Loop(call),
        states_gradient(call.array<T>("states_gradient", batch * (steps + 1) * width)),
        gradient_count(call.integer("gradient_count") + kLanes<T>),
        gradients(call.output<double>("gradients", program.tasks * gradient_count)),
        totals(call.output<T>("totals", kTotals * batch * width)),
        inputs_gradient(
            program.input_gradient < 0
                ? nullptr
                : call.output<T>("inputs_gradient", batch * (steps + 1) * program.input_width)),
        constants_gradient(
            program.constant_gradient < 0
                ? nullptr
                : call.output<T>("constants_gradient", batch * program.learnt_width)),
        input_sums(
            this->template take<T>(inputs_gradient ? program.input_width * program.tile : 0)),
        constant_sums(this->template take<double>(
            constants_gradient ? program.learnt_width * program.tile : 0)) {
    require(this->tape, "missing array tape");
    this->scheme_memory =
        this->arena.take(this->stages == 2 ? SchemeAdjoint<T, 2>::bytes(tables, columns)
                                           : SchemeAdjoint<T, 1>::bytes(tables, columns));
  }

  FDE_DEVICE void operator()(Team& team) const {
    double* own = gradients + team.task * gradient_count;
    for (int64_t i = team.rank; i < gradient_count; i += team.size) own[i] = 0;
    const Machine<T> machine = program.set_up(team, own);
    program.each_tile(team, machine, [&](const Tile<T>& tile, auto proceed) {
      return this->stages == 2 ? run<2>(team, machine, tile, proceed)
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
    auto adjoint = [&](int column) {
      return SchemeAdjoint<T, Stages>(tables, memory, columns, column);
    };
    auto valid = [&](const T* from, int i) { return first_lanes(load(from + i), columns - i); };
    const int input_columns = inputs_gradient ? program.input_width * tile.size : 0;
    const int constant_columns = constants_gradient ? program.learnt_width * tile.size : 0;
    const int64_t last = Stages * steps - 1, row = (steps + 1) * width;

    auto finish_inputs = [&](int64_t n) {
      if (!inputs_gradient) return;
      const int count = program.input_width;
      tile.write(team, inputs_gradient + n * count, (steps + 1) * count, input_sum, count);
      team.each<T>(input_columns, [&](int i) { store(input_sum + i, V{}); });
    };

    team.each<T>(columns, [&](int i) { adjoint(i).start(this->order_of(tile, i)); });
    team.each<T>(input_columns, [&](int i) { store(input_sum + i, V{}); });
    team.each<T>(constant_columns, [&](int i) { clear_totals<T>(constant_sum + i); });
    const T* tape = this->tape_of(tile);
    int waiting = 0;
    for (int64_t e = last; e >= 0; --e) {
      if (this->polls_at(e) && !proceed(double(last - e) / double(last + 1))) return false;
      const bool is_guess = e & (Stages - 1), leads_to_state = Stages == 1 || is_guess;
      const int64_t n = uint64_t(e + Stages - 1) / Stages;
      if (leads_to_state)
        tile.read(team, spare, states_gradient + uint64_t(e + 1) / Stages * width, row, width,
                  true);
      team.each<T>(columns, [&](int i) {
        V gradient = e < last ? valid(point_gradient, i) : V{};
        if (leads_to_state) gradient += load(spare + i);
        store(registers + program.seed + i, adjoint(i).retreat(e, gradient));
      });
      if (!is_guess) finish_inputs(n + 1);
      if (!is_guess || e == last) this->set_time(team, tile, registers, n);
      team.sync();  // the span's members are not those of the registers in it
      Loop::copy(team, registers + program.saved, tape + e * program.saved_count,
                 program.saved_count);

      if (leads_to_state) tile.expect(states_gradient + e / Stages * width, row, width);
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
      }
      team.each<T>(input_columns, [&](int i) {
        store(input_sum + i, load(input_sum + i) + load(registers + program.input_gradient + i));
      });
      team.each<T>(constant_columns, [&](int i) {
        accumulate(constant_sum + i, 1, load(registers + program.constant_gradient + i));
      });
    }
    finish_inputs(0);

    tile.read(team, spare, states_gradient, row, width, true);
    for (int which = 0; which < kTotals; ++which) {
      this->write_plane(team, tile, totals, which, [&](int i) {
        const V total = adjoint(i).total(which);
        return which == SchemeAdjoint<T, Stages>::kStart
                   ? total + load(spare + i) + load(point_gradient + i)
                   : total;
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
