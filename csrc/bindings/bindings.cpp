// The only code that knows Python: it checks a launch's tensors and runs its tasks without the GIL.
#include <pybind11/pybind11.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>
#include <unordered_map>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "core/launch.h"

namespace py = pybind11;
using fdefast::Dtype;

namespace {

// torch_parallel_for of torch's stable C interface. A second OpenMP runtime can crash torch.
using ParallelFor = int32_t (*)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*),
                                void*);

class TorchCrew final : public fdefast::Crew {
 public:
  TorchCrew(int64_t tasks, fdefast::Call::Task task, const void* context, py::handle progress,
            py::handle callback)
      : tasks_(tasks), task_(task), context_(context), progress_(progress), callback_(callback) {}

  void run(ParallelFor parallel_for, int64_t workers) {
    {
      py::gil_scoped_release released;
      auto work = [](int64_t, int64_t, void* crew) { static_cast<TorchCrew*>(crew)->work(); };
      if (parallel_for && workers > 1) parallel_for(0, workers, 1, work, this);
      if (next_ < tasks_) this->work();
    }
    if (error_) std::rethrow_exception(error_);
  }

  bool proceed(double done) override {
    if (std::this_thread::get_id() == caller_ && !stopped_ && Clock::now() > next_poll_) {
      in_python([&] {
        if (PyErr_CheckSignals() != 0) throw py::error_already_set();
        if (!progress_.is_none()) progress_(done);
      });
      next_poll_ = Clock::now() + kPollInterval;
    }
    return !stopped_;
  }

  bool call_back(int request, int64_t index) override {
    in_python([&] { callback_(request, index); });
    return !stopped_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kPollInterval{50};

  template <class F>
  void in_python(F body) {
    py::gil_scoped_acquire held;
    try {
      body();
    } catch (py::error_already_set&) {
      error_ = std::current_exception();
      stopped_ = true;
    }
  }

  void work() {
    for (int64_t i = next_++; i < tasks_; i = next_++, ++finished_) {
      if (!stopped_) task_(context_, i, *this);
    }
    // Only the calling thread can see Ctrl-C, so it keeps watch until the others are done.
    while (std::this_thread::get_id() == caller_ && finished_ < tasks_) {
      proceed(1.0);
      std::this_thread::yield();
    }
  }

  const int64_t tasks_;
  const fdefast::Call::Task task_;
  const void* const context_;
  const py::handle progress_, callback_;
  const std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point next_poll_ = Clock::now() + kPollInterval;
  std::atomic<int64_t> next_{0}, finished_{0};
  std::atomic<bool> stopped_{false};
  std::exception_ptr error_;
};

// Argument names are literals, so each needs to become a Python string only once.
py::handle key(const char* name) {
  static std::unordered_map<const char*, PyObject*> keys;
  PyObject*& known = keys[name];
  if (!known) known = PyUnicode_InternFromString(name);
  return known;
}

py::object call_method(py::handle self, py::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(self.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// One loaded back end, with what it needs of torch.
struct Backend {
  decltype(&fdefast_find_kernel) find_kernel;
  ParallelFor parallel_for;
  py::tuple dtypes;     // torch's, in the order of Dtype
  py::object allocate;  // (count, dtype, device) -> tensor
  py::handle data_ptr = key("data_ptr"), dtype = key("dtype"), device = key("device"),
             numel = key("numel"), is_contiguous = key("is_contiguous"), is_neg = key("is_neg"),
             clone = key("clone");

  py::object torch_dtype(Dtype which) const { return dtypes[int(which)]; }
};

class PythonCall final : public fdefast::Call {
 public:
  PythonCall(const Backend& backend, py::handle torch_device, const py::dict& arguments)
      : backend_(backend), torch_device_(torch_device), arguments_(arguments) {}

  int64_t integer(const char* name) override { return arguments_[key(name)].cast<int64_t>(); }
  void integers(const char* name, int32_t* to, int count) override {
    const py::tuple values = arguments_[key(name)];
    fdefast::require(int(values.size()) == count, "a kernel argument has the wrong length");
    for (int i = 0; i < count; ++i) to[i] = values[i].cast<int32_t>();
  }
  double real(const char* name) override { return arguments_[key(name)].cast<double>(); }

  void* find(const char* name, Dtype dtype, int64_t count) override {
    const py::handle tensor = optional_argument(name);
    if (tensor.is_none()) return nullptr;
    auto check = [name](bool passed, const char* fault) {
      if (!passed) throw std::invalid_argument(std::string("kernel argument ") + name + fault);
    };
    // A tuple is native.Fixed, which holds what would take six calls to ask.
    const bool is_fixed = PyTuple_Check(tensor.ptr());
    auto fixed = [&](int field) {
      return py::reinterpret_borrow<py::object>(PyTuple_GET_ITEM(tensor.ptr(), field));
    };
    const py::object own_dtype = is_fixed ? fixed(0) : py::getattr(tensor, backend_.dtype);
    const py::object own_device = is_fixed ? fixed(1) : py::getattr(tensor, backend_.device);
    const py::object size = is_fixed ? fixed(2) : call_method(tensor, backend_.numel);
    check(own_dtype.is(backend_.torch_dtype(dtype)), " has the wrong dtype");
    check(own_device.equal(torch_device_), " is on the wrong device");
    check(is_fixed || call_method(tensor, backend_.is_contiguous).cast<bool>(),
          " is not contiguous");
    const int64_t held = size.cast<int64_t>();
    check(count >= 0 && held >= count, " is too small");
    if (is_fixed) return reinterpret_cast<void*>(fixed(3).cast<uintptr_t>());
    void* data = address(tensor);
    if (held == 0 || (data && !call_method(tensor, backend_.is_neg).cast<bool>())) return data;
    // Torch negates some views lazily, and keeps no memory for some zero gradients. A clone holds
    // the values themselves. Kernels write only to our own buffers, which are of neither kind.
    data = address(clones_.emplace_back(call_method(tensor, backend_.clone)));
    check(data, " has no memory of its own");
    return data;
  }

  void* allocate(const char* name, Dtype dtype, int64_t count) override {
    py::object tensor = backend_.allocate(count, backend_.torch_dtype(dtype), torch_device_);
    outputs[key(name)] = tensor;
    return address(tensor);
  }

  void run_tasks(int64_t tasks, Task task, const void* context) override {
    TorchCrew(tasks, task, context, optional_argument("progress"), optional_argument("callback"))
        .run(backend_.parallel_for, fdefast::lesser(tasks, limits.workers));
  }

  py::dict outputs;

 private:
  py::handle optional_argument(const char* name) const {
    PyObject* value = PyDict_GetItem(arguments_.ptr(), key(name).ptr());
    return value ? value : Py_None;
  }
  void* address(py::handle tensor) const {
    return reinterpret_cast<void*>(call_method(tensor, backend_.data_ptr).cast<uintptr_t>());
  }

  const Backend& backend_;
  const py::handle torch_device_;
  const py::dict& arguments_;
  std::vector<py::object> clones_;
};

py::dict launch(const Backend& backend, const char* kernel, py::handle dtype, py::handle device,
                int device_index, uintptr_t stream, int64_t workers, int64_t shared_bytes,
                const py::dict& arguments) {
  const bool is_double = dtype.is(backend.torch_dtype(Dtype::kFloat64));
  fdefast::require(is_double || dtype.is(backend.torch_dtype(Dtype::kFloat32)),
                   "kernels take float32 or float64");
  const fdefast::Launcher launcher = backend.find_kernel(kernel, is_double);
  if (!launcher)
    throw std::runtime_error(std::string("no kernel ") + kernel + ": reinstall fdefast");
  PythonCall call(backend, device, arguments);
  call.limits = {workers, shared_bytes};
  call.device = device_index;
  call.stream = reinterpret_cast<void*>(stream);
  launcher(call);
  return call.outputs;
}

// Faulting in a trajectory 4 KiB at a time can take as long as computing it. NumPy does the same.
void prefer_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const size_t to_next_page = -address % 4096;
  madvise(reinterpret_cast<void*>(address + to_next_page), bytes - to_next_page, MADV_HUGEPAGE);
#endif
}

// The back ends that this processor can run, best first.
py::list instruction_sets() {
  py::list names;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
    names.append("avx512");
  }
  if (avx2) names.append("avx2");
#elif defined(__aarch64__)
  names.append("neon");
#endif
  names.append("baseline");
  return names;
}

}  // namespace

PYBIND11_MODULE(bindings, module) {
  module.def("instruction_sets", instruction_sets);
  module.def("prefer_huge_pages", prefer_huge_pages);
  py::class_<Backend>(module, "Backend")
      .def(py::init(
          [](uintptr_t find_kernel, uintptr_t parallel_for, py::tuple dtypes, py::object allocate) {
            return Backend{reinterpret_cast<decltype(&fdefast_find_kernel)>(find_kernel),
                           reinterpret_cast<ParallelFor>(parallel_for), dtypes, allocate};
          }))
      .def("launch", launch);
}
