// A whole collocation solve, with its check.
#pragma once

#include "collocation/check.h"
#include "collocation/chunks.h"
#include "collocation/march.h"
#include "collocation/tiles.h"

namespace fdefast::collocation {

template <class T>
struct Solve {
  // What a tile reports; fdefast/_kernels/collocation.py mirrors it.
  struct Report {
    double error, held_until, steps, rejected, evaluations;
  };
  struct Tape {
    Chunks<T> states, slopes;
    Chunks<double> orders;
  };
  struct Record {
    Chunks<Panel> panels;
    Tape tapes[2];
  };

  const Plan plan;
  const Tiles<T> tiles;
  const Mesh given;
  const bool keeps_tape, keeps_slopes;
  const double jitter;
  const T *y0, *dy0;
  T* states;  // (batch, times, width)
  Report* reports;

  explicit Solve(Call& call)
      : plan(call),
        tiles(call, plan),
        given(call, tiles.count),
        keeps_tape(call.integer("keeps_tape")),
        keeps_slopes(call.integer("keeps_slopes")),
        jitter(call.real("jitter")),
        y0(call.array<T>("y0", plan.batch * plan.width)),
        dy0(call.optional<T>("dy0", plan.batch * plan.width)),
        states(call.optional<T>("states", plan.batch * plan.time_count * plan.width)),
        reports(reinterpret_cast<Report*>(
            zeros(call, "reports", tiles.count * sizeof(Report) / sizeof(double)))) {}

  static void launch(Call& call) {
    const Solve self(call);
    const Plan& plan = self.plan;
    std::vector<Record> records(self.tiles.count);
    const bool done = run_guarded(call, self.tiles.tasks, [&](int64_t task, Crew& crew) {
      if (plan.called) {
        CalledField field(crew, plan.mailbox, {int(plan.batch), plan.width});
        return self.solve_tile(crew, field, 0, 0, plan.batch, records[0]);
      }
      if (plan.batch == 1 && self.tiles.driven->program.tile > 1) {
        LanesField<T> field(crew, *self.tiles.driven);
        return self.solve_tile(crew, field, 0, 0, 1, records[0]);
      }
      ProgramField<T> field(crew, *self.tiles.driven);
      self.tiles.each(task, [&](int64_t tile, int64_t first, int rows) {
        field.enter(first, rows);
        self.solve_tile(crew, field, tile, first, rows, records[tile]);
      });
    });
    if (done && (self.keeps_tape || plan.check)) self.hand_over(call, records);
  }

  void solve_tile(Crew& crew, Field& field, int64_t tile, int64_t first, int rows,
                  Record& record) const {
    const int64_t width = plan.width, offset = first * width, count = rows * width;
    const Vector start(y0 + offset, y0 + offset + count);
    const Vector slope = dy0 ? Vector(dy0 + offset, dy0 + offset + count) : Vector(count);
    System system(plan, crew, field, first, rows, jitter);
    system.sparsity.can_widen = std::is_same_v<T, float> && !plan.called && !given.starts;
    Stepper stepper(system, plan.method, start.data(), slope.data(), keeps_slopes);
    std::optional<Check> check;
    if (plan.check) check.emplace(stepper, keeps_slopes);
    auto output = [&](int row, int64_t index) {
      return states + ((first + row) * plan.time_count + index) * width;
    };
    for (int row = 0; states && row < rows; ++row)
      std::copy_n(y0 + offset + row * width, width, output(row, 0));

    Vector slopes;
    March march(stepper, [&](const Panel& panel) {
      auto write = [&](int row, int sharing, int64_t index, double time) {
        double weights[kMostStages + 1];
        plan.method.nodes.interpolate((time - panel.start) / stepper.scheme.h, weights);
        for (const int end = row + sharing; row < end; ++row)
          stepper.track.sample(weights, row * width, width, output(row, index));
      };
      if (states) plan.each_output(panel, first, rows, write);
      if (keeps_tape || check) record.panels.append(&panel, 1, 1);
      if (keeps_tape) keep(stepper, slopes, record.tapes[0]);
      if (check && check->follow(panel)) {
        if (keeps_tape) keep(check->stepper, slopes, record.tapes[1]);
        check->stepper.track.close();
      }
      const double numbers = record.tapes[0].states.size() * (check ? 4 : 2);
      const double bytes = sizeof(T) * numbers + sizeof(Panel) * record.panels.size();
      if (bytes * tiles.count > plan.most_bytes) throw Failure{kTooLarge, panel.start};
    });
    if (given.starts) {
      const int64_t* range = given.starts + tile;
      march.by_given_steps(given.panels + range[0], range[1] - range[0]);
      // Halving the steps has not helped, and rounding is the likely cause.
      constexpr double kSuspect = 0.25;
      if (states && check && check->error() > 1 && march.spread_rounding > kSuspect)
        throw Failure{kNeedsDouble, check->held_until};
    } else {
      plan.steps ? march.by_fixed_steps() : march.adaptively();
      if (!plan.steps && hides_a_small_column(stepper)) throw Failure{kHidden};
    }
    reports[tile] = {check ? check->error() : 0, check ? check->held_until : kInfinity,
                     double(march.accepted), double(march.rejected), double(system.evaluations)};
  }

  // Stage arrays are kept as [s][tile size * width].
  void keep(Stepper& stepper, Vector& slopes, Tape& tape) const {
    Track& track = stepper.track;
    const size_t count = stepper.system.columns.count(), kept = tiles.size * plan.width;
    auto append = [&](Chunks<T>& to, const double* stages) {
      for (int i = 0; i < track.s; ++i) to.append(stages + i * track.n, count, kept);
    };
    append(tape.states, track.y());
    if (keeps_slopes) {
      slopes.resize(greater(slopes.size(), track.k.size()));
      track.order_slope(slopes.data());
      append(tape.slopes, slopes.data());
    }
    const double* orders = stepper.points.orders;
    if (plan.method.variable) tape.orders.append(orders, track.s, track.s);
  }

  void hand_over(Call& call, std::vector<Record>& records) const {
    // The records' parts go end to end into one array of U.
    bool goes_on = true;
    auto join = [&](const char* name, auto unit, auto part) {
      using U = decltype(unit);
      using Part = std::remove_reference_t<decltype(part(records[0]))>;
      using Item = typename Part::Item;
      size_t total = 0;
      for (Record& record : records) total += part(record).size();
      if (!total || !goes_on) return;
      Item* to = reinterpret_cast<Item*>(call.output<U>(name, total * sizeof(Item) / sizeof(U)));
      auto move = [&](auto poll) {
        for (Record& record : records) to = part(record).move_to(to, poll), poll();
      };
      if (total <= Part::kChunk) return move([] {});
      goes_on = run_guarded(call, 1,
                            [&](int64_t, Crew& crew) { move([&] { Progress(crew, 1).poll(); }); });
    };
    int64_t* starts = call.output<int64_t>("starts", records.size() + 1);
    starts[0] = 0;
    for (size_t tile = 0; tile < records.size(); ++tile)
      starts[tile + 1] = starts[tile] + records[tile].panels.size();
    join("panels", 0.0, [](Record& record) -> auto& { return record.panels; });
    for (int k = 0; k < 2; ++k) {
      join(kTapeNames[k].states, T(),
           [&](Record& record) -> auto& { return record.tapes[k].states; });
      join(kTapeNames[k].slopes, T(),
           [&](Record& record) -> auto& { return record.tapes[k].slopes; });
      join(kTapeNames[k].orders, 0.0,
           [&](Record& record) -> auto& { return record.tapes[k].orders; });
    }
  }
};

}  // namespace fdefast::collocation
