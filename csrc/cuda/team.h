// The GPU's team: one block of threads.
#pragma once

#include "core/launch.h"
#include "pack.h"

// What only a GPU can run is in hardware.h. The tests put CPU threads in its place.
#ifdef __CUDACC__
#include "hardware.h"
#else
#include "emulated_hardware.h"
#endif

namespace fdefast {

constexpr int kWarp = 32;

// Tasks for `count` independent items; the grain matters on the CPU only.
inline Geometry spread(int64_t count, int64_t, const Limits& limits) {
  const int threads = count < 256 * limits.workers ? 64 : 256;
  return {greater<int64_t>(1, lesser(ceil_div(count, threads), 32 * limits.workers)), threads};
}

struct Team {
  static constexpr bool kOnGpu = true;

  int rank, size;
  int64_t task, tasks;
  uint8_t* shared;
  uint8_t* scratch;

  FDE_DEVICE void sync() const { hardware::sync_block(); }

  // A launch on the GPU runs to its end.
  FDE_DEVICE bool proceed(double) const { return true; }

  // Calls body(index) for every one of `count` values, each in one member of the team. An index
  // always falls to the same member, so no barrier is needed between passes over the same values.
  template <class T, class F>
  FDE_DEVICE void each(int count, F body) const {
    FDE_UNROLL_BY(1)
    for (int index = rank; index < count; index += size) body(index);
  }

  // The same, over all the tasks of the launch.
  template <class T, class F>
  FDE_DEVICE void each_in_launch(int64_t count, F body) const {
    FDE_UNROLL_BY(1)
    for (int64_t index = task * size + rank; index < count; index += tasks * size) body(index);
  }

  // The sum over each aligned group of `width` members, a power of two up to a warp, in a fixed
  // order. Whole warps must call it.
  template <class T>
  FDE_DEVICE T sum_over(int width, T value) const {
    for (int distance = width / 2; distance > 0; distance /= 2) {
      value += hardware::exchange(value, distance);
    }
    return value;
  }
};

template <class Kernel>
struct Job {
  Kernel kernel;
  uint8_t* scratch;
  int64_t scratch_bytes;

  FDE_DEVICE void operator()(int thread, int threads, int64_t block, int64_t blocks,
                             uint8_t* shared) const {
    Team team{thread, threads, block, blocks, shared, scratch + block * scratch_bytes};
    kernel(team);
  }
};

template <class Kernel>
void launch(Call& call) {
  Job<Kernel> job{Kernel(call), nullptr, 0};
  const Geometry geometry = job.kernel.geometry(call.limits);
  require(geometry.threads % kWarp == 0 && geometry.threads <= hardware::kMostThreads &&
              geometry.shared_bytes <= call.limits.shared_bytes,
          "a kernel asks for more than the GPU has");
  job.scratch_bytes = round_up(geometry.scratch_bytes, 128);
  if (job.scratch_bytes) {
    job.scratch = call.output<uint8_t>("scratch", geometry.tasks * job.scratch_bytes);
  }
  if (geometry.tasks > 0) hardware::start(job, geometry, call);
}

}  // namespace fdefast
