// The contract between a kernel, the back end that runs it and the caller that owns the memory.
//
// A kernel is a class template over float and double with three members:
//
//   explicit Kernel(Call&);                 reads and checks its arguments, on the host
//   Geometry geometry(const Limits&) const; how many tasks, and the memory that each needs
//   void operator()(Team&) const;           the body of one task
//
// FDEFAST_KERNEL(name, Kernel) in csrc/kernels makes it callable as launch("name", ...).
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>

#include "core/config.h"

namespace fdefast {

enum class Dtype : int { kFloat32, kFloat64, kInt32, kInt64, kUint8 };

template <class U>
constexpr Dtype dtype_of() {
  using Plain = std::remove_const_t<U>;
  if constexpr (std::is_same_v<Plain, float>) {
    return Dtype::kFloat32;
  } else if constexpr (std::is_same_v<Plain, double>) {
    return Dtype::kFloat64;
  } else if constexpr (std::is_same_v<Plain, int32_t>) {
    return Dtype::kInt32;
  } else if constexpr (std::is_same_v<Plain, int64_t>) {
    return Dtype::kInt64;
  } else {
    static_assert(std::is_same_v<Plain, uint8_t>);
    return Dtype::kUint8;
  }
}

struct Limits {
  int64_t workers;       // CPU threads, or GPU multiprocessors
  int64_t shared_bytes;  // the most shared memory that a task may ask for; 0 on the CPU
};

struct Geometry {
  int64_t tasks = 1;
  int threads = 256;          // of one task on the GPU, a multiple of 32
  int64_t shared_bytes = 0;   // Team::shared
  int64_t scratch_bytes = 0;  // Team::scratch, uninitialised, 64-byte aligned
};

// The threads that run a CPU launch.
class Crew {
 public:
  // Tells the caller how far the launch is, from 0 to 1. False means: stop now.
  virtual bool proceed(double done) = 0;
  // Calls the argument "callback", in a launch of one task. False means that it raised.
  virtual bool call_back(int request, int64_t index) = 0;

 protected:
  ~Crew() = default;
};

// One launch as its caller sees it. Arrays are contiguous and on the launch's device.
class Call {
 public:
  using Task = void (*)(const void* context, int64_t task, Crew& crew);

  virtual int64_t integer(const char* name) = 0;
  virtual void integers(const char* name, int32_t* to, int count) = 0;
  virtual double real(const char* name) = 0;
  // The argument `name`, which must hold at least `count` elements; null where it is absent.
  virtual void* find(const char* name, Dtype dtype, int64_t count) = 0;
  // A new, uninitialised array, which the caller receives under `name`.
  virtual void* allocate(const char* name, Dtype dtype, int64_t count) = 0;
  virtual void run_tasks(int64_t tasks, Task task, const void* context) = 0;

  template <class U>
  U* optional(const char* name, int64_t count) {
    return static_cast<U*>(find(name, dtype_of<U>(), count));
  }
  template <class U>
  U* array(const char* name, int64_t count) {
    U* data = optional<U>(name, count);
    if (!data && count > 0) throw std::invalid_argument(std::string("missing array ") + name);
    return data;
  }
  template <class U>
  U* output(const char* name, int64_t count) {
    return static_cast<U*>(allocate(name, dtype_of<U>(), count));
  }

  Limits limits{1, 0};
  int device = 0;
  void* stream = nullptr;

 protected:
  ~Call() = default;
};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

using Launcher = void (*)(Call&);
bool register_kernel(const char* name, Launcher for_float, Launcher for_double);

}  // namespace fdefast

// The one symbol that a back end exports; null for an unknown name.
extern "C" __attribute__((visibility("default"))) fdefast::Launcher fdefast_find_kernel(
    const char* name, bool is_double);

#define FDEFAST_KERNEL(name, Kernel)                                               \
  [[maybe_unused]] static const bool registered_##name = fdefast::register_kernel( \
      #name, fdefast::launch<fdefast::Kernel<float>>, fdefast::launch<fdefast::Kernel<double>>)
