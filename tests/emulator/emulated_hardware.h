// Stands in for csrc/cuda/hardware.h: a GPU thread is a CPU thread, and a barrier is a real one.
#pragma once

#include <pthread.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <thread>
#include <vector>

#include "core/launch.h"

namespace fdefast::hardware {

constexpr int kMostThreads = 256;

struct Barrier {
  explicit Barrier(int count) { pthread_barrier_init(&barrier, nullptr, count); }
  ~Barrier() { pthread_barrier_destroy(&barrier); }
  void wait() { pthread_barrier_wait(&barrier); }
  pthread_barrier_t barrier;
};

// Of exactly this size, so that a step outside is seen, and full of NaN, so that a read of what
// nobody wrote is too.
inline uint8_t* poisoned(size_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 128, bytes) != 0) throw std::bad_alloc();
  return static_cast<uint8_t*>(std::memset(memory, 0xff, bytes));
}

struct Block {
  explicit Block(const Geometry& geometry)
      : barrier(geometry.threads), shared(poisoned(geometry.shared_bytes)) {
    for (int first = 0; first < geometry.threads; first += 32) warps.emplace_back(32);
  }
  ~Block() { std::free(shared); }

  Barrier barrier;
  std::deque<Barrier> warps;
  uint8_t* shared;
  double exchanged[kMostThreads];
};

inline thread_local Block* own_block;
inline thread_local int own_rank;

inline void sync_block() { own_block->barrier.wait(); }

template <class T>
T exchange(T value, int distance) {
  Barrier& warp = own_block->warps[own_rank / 32];
  own_block->exchanged[own_rank] = value;
  warp.wait();
  value = T(own_block->exchanged[own_rank ^ distance]);
  warp.wait();
  return value;
}

// Blocks run two at a time, so that a race between neighbours is seen too.
template <class Job>
void start(const Job& job, const Geometry& geometry, const Call&) {
  for (int64_t first = 0; first < geometry.tasks; first += 2) {
    std::deque<Block> blocks;
    std::vector<std::thread> threads;
    for (int64_t index = first; index < lesser(first + 2, geometry.tasks); ++index) {
      Block* block = &blocks.emplace_back(geometry);
      for (int rank = 0; rank < geometry.threads; ++rank) {
        threads.emplace_back([&, block, index, rank] {
          own_block = block;
          own_rank = rank;
          job(rank, geometry.threads, index, geometry.tasks, block->shared);
        });
      }
    }
    for (std::thread& thread : threads) thread.join();
  }
}

}  // namespace fdefast::hardware
