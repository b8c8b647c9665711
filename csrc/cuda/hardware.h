// All that only a GPU can exercise: the barrier, the warp shuffle and the launch.
#pragma once

#include <cuda_runtime.h>

#include "core/launch.h"

namespace fdefast::hardware {

constexpr int kMostThreads = 256;

FDE_DEVICE void sync_block() { __syncthreads(); }

// The value of the lane whose number differs in the bits of `distance`.
template <class T>
FDE_DEVICE T exchange(T value, int distance) {
  return __shfl_xor_sync(0xffffffffu, value, distance);
}

template <class Job>
__global__ void __launch_bounds__(kMostThreads) run(const __grid_constant__ Job job) {
  extern __shared__ __align__(128) uint8_t shared[];
  job(threadIdx.x, blockDim.x, blockIdx.x, gridDim.x, shared);
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA error in fdefast: ") + cudaGetErrorString(status));
  }
}

template <class Job>
void start(const Job& job, const Geometry& geometry, const Call& call) {
  check(cudaSetDevice(call.device));
  if (geometry.shared_bytes > 48 * 1024) {
    check(cudaFuncSetAttribute(run<Job>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               int(call.limits.shared_bytes)));
  }
  run<<<unsigned(geometry.tasks), geometry.threads, geometry.shared_bytes,
        static_cast<cudaStream_t>(call.stream)>>>(job);
  check(cudaGetLastError());
}

}  // namespace fdefast::hardware
