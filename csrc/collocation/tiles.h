// How a batch is shared out. Each tile of a recorded f has panels of its own. A called f may mix
// rows, so its batch is one tile.
#pragma once

#include "collocation/plan.h"
#include "collocation/program_field.h"

namespace fdefast::collocation {

constexpr int64_t kPanelNumbers = sizeof(Panel) / sizeof(double);

inline double* zeros(Call& call, const char* name, int64_t count) {
  double* array = call.output<double>(name, count);
  std::fill_n(array, count, 0);
  return array;
}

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

template <class T>
struct Tiles {
  std::optional<DrivenProgram<T>> driven;
  int64_t batch, size, count, tasks;

  Tiles(Call& call, const Plan& plan) : batch(plan.batch) {
    if (!plan.called) driven.emplace(call, false);
    size = driven && batch > 1 ? driven->program.tile : batch;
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

// The panels of every tile, one tile after another.
struct Mesh {
  const int64_t* starts;  // of each tile's panels, and then their count; null if there is no mesh
  const Panel* panels;

  Mesh(Call& call, int64_t tiles)
      : starts(call.optional<int64_t>("starts", tiles + 1)),
        panels(reinterpret_cast<const Panel*>(
            call.array<double>("panels", starts ? starts[tiles] * kPanelNumbers : 0))) {}
};

// The names of the arrays that the adjoint needs of the solution, and of its check. For each node
// they have the tile's states, their slopes in the order, and the order if it varies.
constexpr struct {
  const char *states, *slopes, *orders;
} kTapeNames[] = {{"tape", "slopes", "orders"}, {"check_tape", "check_slopes", "check_orders"}};

}  // namespace fdefast::collocation
