// A whole collocation solve, and its exact adjoint on the same panels.
//
// Each tile of a recorded f has panels of its own. A called f may mix rows, so its batch is one
// tile.
#pragma once

#include <optional>

#include "collocation/twin.h"

namespace fdefast::collocation {

constexpr int64_t kPanelNumbers = sizeof(Panel) / sizeof(double);

// Runs body(task, crew) for every task, and reports the earliest failure as "failure".
inline bool run_guarded(Call& call, int64_t tasks,
                        const std::function<void(int64_t, Crew&)>& body) {
  struct Job {
    const std::function<void(int64_t, Crew&)>& body;
    mutable std::vector<Failure> failures;
  } job{body, std::vector<Failure>(tasks)};
  auto run = [](const void* context, int64_t task, Crew& crew) {
    const Job& job = *static_cast<const Job*>(context);
    try {
      job.body(task, crew);
    } catch (const Failure& failure) {
      job.failures[task] = failure;
    } catch (const std::bad_alloc&) {
      job.failures[task] = {kTooLarge};
    }
  };
  call.run_tasks(tasks, run, &job);
  Failure first{kDone, kInfinity};
  for (const Failure& failure : job.failures) {
    if (failure.outcome != kDone && failure.time < first.time) first = failure;
  }
  if (first.outcome == kDone) return true;
  double* report = call.output<double>("failure", 2);
  report[0] = first.outcome, report[1] = first.time;
  return false;
}

// How the batch is cut up.
template <class T>
struct Tiles {
  std::optional<DrivenProgram<T>> driven;
  int64_t batch, size, count, tasks;

  Tiles(Call& call, const Plan& plan) : batch(plan.batch) {
    if (!plan.called) driven.emplace(call, false);
    size = driven ? driven->program.tile : batch;
    count = ceil_div(batch, size);
    // Only the calling thread can call back.
    tasks = driven && !plan.method.variable ? driven->program.tasks : 1;
  }

  template <class F>
  void each(int64_t task, F body) const {
    for (int64_t tile = task; tile < count; tile += tasks) {
      body(tile, tile * size, int(lesser(size, batch - tile * size)));
    }
  }
};

// What the adjoint needs of one tile. Stage arrays are kept as [s][tile size * width].
template <class T>
struct Tape {
  std::vector<Panel> panels;
  std::vector<T> states, order_slopes;
};

template <class T>
struct Solve {
  const Plan plan;
  const Tiles<T> tiles;
  const bool keeps_tape, keeps_slopes, minds_kinks;
  const double nudge_share;
  const T *y0, *dy0;
  const double* nudges;  // (2, batch, width): of y0 and dy0 for the twin, if there is one
  T* states;             // (batch, times, width)

  explicit Solve(Call& call)
      : plan(call),
        tiles(call, plan),
        keeps_tape(call.integer("keeps_tape")),
        keeps_slopes(call.integer("keeps_slopes")),
        minds_kinks(call.integer("minds_kinks")),
        nudge_share(call.real("nudge_share")),
        y0(call.array<T>("y0", plan.batch * plan.width)),
        dy0(call.optional<T>("dy0", plan.batch * plan.width)),
        nudges(call.optional<double>("nudges", 2 * plan.batch * plan.width)),
        states(call.array<T>("states", plan.batch * plan.time_count * plan.width)) {}

  static void launch(Call& call) {
    const Solve self(call);
    const Plan& plan = self.plan;
    std::optional<DrivenProgram<T>> nudged;
    if (self.nudges && !plan.called) nudged.emplace(call, true);
    std::vector<Tape<T>> tapes(self.tiles.count);
    const bool done = run_guarded(call, self.tiles.tasks, [&](int64_t task, Crew& crew) {
      const Nodes& nodes = plan.method.nodes;
      if (plan.called) {
        CalledField field(crew, plan.mailbox, nodes.s, {int(plan.batch), plan.width});
        return self.solve_tile(crew, field, 0, plan.batch, tapes[0]);
      }
      ProgramField<T> field(crew, *self.tiles.driven, nodes, nullptr);
      std::optional<ProgramField<T>> twin;
      if (nudged) field.second = &twin.emplace(crew, *nudged, nodes, nullptr);
      self.tiles.each(task, [&](int64_t tile, int64_t first, int rows) {
        field.enter(first, rows);
        if (twin) twin->enter(first, rows);
        self.solve_tile(crew, field, first, rows, tapes[tile]);
      });
    });
    if (done && self.keeps_tape) hand_over(call, tapes);
  }

  void solve_tile(Crew& crew, Field& field, int64_t first, int rows, Tape<T>& tape) const {
    March march(plan, crew, field, first, rows, keeps_slopes);
    Track& track = march.track;
    const int64_t width = plan.width, count = rows * width, offset = first * width;
    std::copy_n(y0 + offset, count, track.start.begin());
    if (dy0) std::copy_n(dy0 + offset, count, track.slope.begin());
    std::optional<Twin> twin;
    if (nudges) {
      Track& nudge = twin.emplace(march, nudge_share, keeps_slopes, minds_kinks).track;
      std::copy_n(nudges + offset, count, nudge.start.begin());
      std::copy_n(nudges + plan.batch * width + offset, count, nudge.slope.begin());
      nudge.begin();
    }
    auto output = [&](int row, int64_t index) {
      return states + ((first + row) * plan.time_count + index) * width;
    };
    for (int row = 0; row < rows; ++row)
      std::copy_n(y0 + offset + row * width, width, output(row, 0));

    auto keep = [&](std::vector<T>& to, const double* stages) {
      for (int i = 0; i < track.s; ++i) {
        to.insert(to.end(), stages + i * track.n, stages + i * track.n + count);
        to.resize(to.size() + (tiles.size - rows) * width);
      }
    };

    march.run(twin ? &*twin : nullptr, [&](const Panel& panel) {
      plan.each_output(panel, first, rows, [&](int row, int64_t index, const double* weights) {
        track.sample(weights, row * width, width, output(row, index));
      });
      if (!keeps_tape) return;
      tape.panels.push_back(panel);
      keep(tape.states, track.y());
      if (keeps_slopes) keep(tape.order_slopes, march.order_slopes());
      const double bytes =
          2.0 * sizeof(T) * tape.states.size() + sizeof(Panel) * tape.panels.size();
      if (bytes * tiles.count > plan.most_bytes) throw Failure{kTooLarge, panel.start};
    });
  }

  static void hand_over(Call& call, std::vector<Tape<T>>& tapes) {
    int64_t* starts = call.output<int64_t>("starts", tapes.size() + 1);
    int64_t numbers = 0, slopes = 0;
    starts[0] = 0;
    for (size_t tile = 0; tile < tapes.size(); ++tile) {
      starts[tile + 1] = starts[tile] + tapes[tile].panels.size();
      numbers += tapes[tile].states.size();
      slopes += tapes[tile].order_slopes.size();
    }
    double* panels = call.output<double>("panels", starts[tapes.size()] * kPanelNumbers);
    T *to = call.output<T>("tape", numbers), *slopes_to = call.output<T>("order_slopes", slopes);
    for (size_t tile = 0; tile < tapes.size(); ++tile) {
      const Tape<T> tape = std::move(tapes[tile]);
      std::memcpy(panels + starts[tile] * kPanelNumbers, tape.panels.data(),
                  tape.panels.size() * sizeof(Panel));
      to = std::copy(tape.states.begin(), tape.states.end(), to);
      slopes_to = std::copy(tape.order_slopes.begin(), tape.order_slopes.end(), slopes_to);
    }
  }
};

// With lambda the gradient of Y and mu that of f's values, a panel's equations are
//   mu = (the gradient of K from later panels) + W^T lambda,
//   lambda = (the gradient of Y from the outputs and the next panel) + J^T mu.
template <class T>
struct Adjoint {
  const Plan plan;
  const Tiles<T> tiles;
  const int64_t panel_count, stage_numbers;
  const int64_t* starts;
  const Panel* panels;
  const T *tape, *order_slopes, *states_gradient;
  double* totals;           // (3, batch, width): the gradients of y0, dy0 and the orders
  double* orders_gradient;  // (panels, s), where the order varies

  explicit Adjoint(Call& call)
      : plan(call),
        tiles(call, plan),
        panel_count(call.integer("panel_count")),
        stage_numbers(plan.method.nodes.s * tiles.size * plan.width),
        starts(call.array<int64_t>("starts", tiles.count + 1)),
        panels(reinterpret_cast<const Panel*>(
            call.array<double>("panels", panel_count * kPanelNumbers))),
        tape(call.array<T>("tape", panel_count * stage_numbers)),
        order_slopes(call.optional<T>("order_slopes", panel_count * stage_numbers)),
        states_gradient(
            call.array<T>("states_gradient", plan.batch * plan.time_count * plan.width)),
        totals(zeros(call, "totals", 3 * plan.batch * plan.width)),
        orders_gradient(plan.method.variable
                            ? zeros(call, "orders_gradient", panel_count * plan.method.nodes.s)
                            : nullptr) {}

  static double* zeros(Call& call, const char* name, int64_t count) {
    double* array = call.output<double>(name, count);
    std::fill_n(array, count, 0);
    return array;
  }

  static void launch(Call& call) {
    const Adjoint self(call);
    const Plan& plan = self.plan;
    if (plan.called) {
      run_guarded(call, 1, [&](int64_t, Crew& crew) {
        CalledField field(crew, plan.mailbox, plan.method.nodes.s, {int(plan.batch), plan.width});
        self.retreat(crew, field, 0, 0, plan.batch);
      });
      return;
    }
    const DrivenProgram<T>& driven = *self.tiles.driven;
    const TiledProgram<T>& program = driven.program;
    const int64_t count = call.integer("gradient_count") + kLanes<T>, learnt = program.learnt_width;
    double* gradients = zeros(call, "gradients", program.tasks * count);
    double* constants = zeros(call, "constants_gradient", plan.batch * learnt);
    const int64_t inputs = plan.batch * driven.knot_count * program.input_width;
    double* inputs_gradient =
        program.input_gradient < 0 ? nullptr : zeros(call, "inputs_gradient", inputs);
    run_guarded(call, self.tiles.tasks, [&](int64_t task, Crew& crew) {
      ProgramField<T> field(crew, driven, plan.method.nodes, gradients + task * count);
      field.inputs_gradient = inputs_gradient;
      self.tiles.each(task, [&](int64_t tile, int64_t first, int rows) {
        field.enter(first, rows);
        self.retreat(crew, field, tile, first, rows);
        for (int64_t k = 0; k < rows * learnt; ++k) {
          constants[first * learnt + k] =
              field.constants_gradient[k % learnt * program.tile + k / learnt];
        }
      });
      field.flush();
    });
  }

  void retreat(Crew& crew, ReverseField& field, int64_t tile, int64_t first, int rows) const {
    const Columns columns{rows, plan.width};
    const Nodes& nodes = plan.method.nodes;
    const bool differential = plan.method.differential;
    const size_t s = nodes.s, n = columns.stride(), count = columns.count(), width = plan.width;
    const size_t kept = stage_numbers / s;
    Scheme scheme(plan.method, plan.orders_from(first), count, false);
    Modes modes(scheme, scheme.order_of);
    StageSolver solver(scheme, columns, plan.habits(true));
    // `direct` is the gradient of the state before the panel, then of Y.
    Vector direct((s + 1) * n), y(s * n), later(s * n), lambda(s * n), mu(s * n), zero(n);
    double *start = totals + first * width, *slope = start + plan.batch * width;
    double* order = slope + plan.batch * width;
    auto given = [&](int row, int64_t index) {
      return states_gradient + ((first + row) * plan.time_count + index) * width;
    };
    const std::function<void(const double*, double*)> pull = [&](const double* seed, double* out) {
      field.pull(y.data(), seed, out, false);
      for (size_t i = 0; i < s * n; ++i) out[i] += direct[n + i];
    };

    for (int64_t index = starts[tile + 1] - 1; index >= starts[tile]; --index) {
      const Panel& panel = panels[index];
      if (!crew.proceed(1 - panel.start / plan.method.span)) throw Failure{kInterrupted};
      std::copy_n(direct.begin(), n, &direct[s * n]);
      std::fill_n(direct.begin(), s * n, 0);
      plan.each_output(panel, first, rows, [&](int row, int64_t at, const double* weights) {
        const T* gradient = given(row, at);
        each_pack(width, [&](size_t c) {
          const size_t left = width - c;
          const Wide g = widened(gradient + c, left);
          for (size_t i = 0; i <= s; ++i) {
            double* to = &direct[i * n + row * width + c];
            store(to, load(to, left) + weights[i] * g, left);
          }
        });
      });
      scheme.prepare(panel);
      field.move_to(panel, index);
      for (size_t i = 0; i < s; ++i) std::copy_n(tape + (index * s + i) * kept, count, &y[i * n]);
      modes.write_adjoint(later.data());
      if (differential) scheme.to_density.apply(later.data(), nullptr, later.data(), true);

      std::copy_n(&direct[n], s * n, lambda.begin());
      const double relative = greater(0.02 * plan.rtol, 2 * plan.eps);
      if (!solver.solve({pull, later.data(), zero.data(), lambda.data(), mu.data(), zero.data(),
                         zero.data(), relative, zero.data()})) {
        throw Failure{solver.saw_finite ? kDiverged : kNotFinite, panel.start};
      }
      field.pull(y.data(), mu.data(), later.data(), true);

      for (size_t i = 0; i < s; ++i) {
        const double t = panel.start + panel.h * nodes.at[i], *own = &lambda[i * n];
        if (differential || nodes.at[i] == 0) {
          for (size_t c = 0; c < count; ++c) direct[c] += own[c];
        } else {
          for (size_t c = 0; c < count; ++c) start[c] += own[c], slope[c] += t * own[c];
        }
        if (!order_slopes) continue;
        const T* slopes = order_slopes + (index * s + i) * kept;
        const double* weight = differential ? &mu[i * n] : own;
        if (orders_gradient) {
          for (size_t c = 0; c < count; ++c)
            orders_gradient[index * s + i] += weight[c] * slopes[c];
        } else {
          for (size_t c = 0; c < count; ++c) order[c] += weight[c] * slopes[c];
        }
      }
      for (size_t i = 0; differential && i < s * n; ++i) lambda[i] = -mu[i];
      modes.read_adjoint(lambda.data());
    }
    for (size_t c = 0; c < count; ++c) start[c] += direct[c] + given(c / width, 0)[c % width];
  }
};

}  // namespace fdefast::collocation
