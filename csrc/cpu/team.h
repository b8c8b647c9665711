// The CPU's team: one thread, whose vector lanes stand in for a GPU block's threads.
#pragma once

#include <cstdlib>
#include <memory>

#include "core/launch.h"
#include "pack.h"
#include "pack_math.h"

namespace fdefast {

// Tasks for `count` independent items, of which `grain` are worth waking a thread for.
inline Geometry spread(int64_t count, int64_t grain, const Limits& limits) {
  const int64_t most = limits.workers > 1 ? 4 * limits.workers : 1;
  return {greater<int64_t>(1, lesser(count / grain, most))};
}

struct Team {
  static constexpr bool kOnGpu = false;
  static constexpr int rank = 0, size = 1;

  int64_t task, tasks;
  uint8_t* shared;
  uint8_t* scratch;
  Crew& crew;

  FDE_DEVICE void sync() const {}

  // False once the caller wants the launch stopped. The whole team must ask together.
  bool proceed(double done) const { return crew.proceed(done); }

  // Calls body(first) for every pack of `count` values, each in one member of the team.
  template <class T, class F>
  FDE_DEVICE void each(int count, F body) const {
    for (int first = 0; first < count; first += kLanes<T>) body(first);
  }

  // The same, over all the tasks of the launch.
  template <class T, class F>
  FDE_DEVICE void each_in_launch(int64_t count, F body) const {
    const int64_t share = round_up(ceil_div(count, tasks), kLanes<T>);
    const int64_t end = lesser(count, (task + 1) * share);
    for (int64_t first = task * share; first < end; first += kLanes<T>) body(first);
  }
};

template <class Kernel>
void launch(Call& call) {
  struct Job {
    Kernel kernel;
    Geometry geometry;
    uint8_t* memory;
  } job{Kernel(call), {}, nullptr};
  Geometry& geometry = job.geometry = job.kernel.geometry(call.limits);
  geometry.shared_bytes = round_up(geometry.shared_bytes, 64);
  geometry.scratch_bytes = round_up(geometry.scratch_bytes, 64);
  const size_t bytes = geometry.tasks * (geometry.shared_bytes + geometry.scratch_bytes);
  const std::unique_ptr<void, void (*)(void*)> memory(
      bytes ? std::aligned_alloc(64, bytes) : nullptr, std::free);
  if (bytes && !memory) throw std::bad_alloc();
  job.memory = static_cast<uint8_t*>(memory.get());
  auto run = [](const void* context, int64_t task, Crew& crew) {
    const Job& job = *static_cast<const Job*>(context);
    const Geometry& geometry = job.geometry;
    uint8_t* own = job.memory + task * (geometry.shared_bytes + geometry.scratch_bytes);
    Team team{task, geometry.tasks, own, own + geometry.shared_bytes, crew};
    job.kernel(team);
  };
  call.run_tasks(geometry.tasks, run, &job);
}

}  // namespace fdefast
