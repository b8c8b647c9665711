// Runs the CUDA back end on CPU threads, as a process of its own so that it can be sanitized.
// It reads launches from standard input, and asks for each argument on standard output.
#include <cstdio>
#include <iostream>

#include "emulated_hardware.h"

namespace {

using fdefast::Dtype;

class PipedCall final : public fdefast::Call {
 public:
  int64_t integer(const char* name) override { return ask<int64_t>("integer", name); }
  double real(const char* name) override { return ask<double>("real", name); }
  void integers(const char* name, int32_t* to, int count) override {
    request("integers", name, Dtype::kInt32, count);
    receive(to, count * sizeof(int32_t));
  }
  void* find(const char* name, Dtype dtype, int64_t count) override {
    if (!ask<uint8_t>("find", name, dtype, count)) return nullptr;
    const Array& array = make(dtype, count);
    receive(array.data, array.bytes);
    return array.data;
  }
  void* allocate(const char* name, Dtype dtype, int64_t count) override {
    request("allocate", name, dtype, count);
    return make(dtype, count).data;
  }
  void run_tasks(int64_t, Task, const void*) override { std::abort(); }

  void send_back() {
    request("done", "-", Dtype::kUint8, 0);
    for (const Array& array : arrays_) {
      std::cout.write(reinterpret_cast<char*>(array.data), array.bytes);
      std::free(array.data);
    }
    std::cout.flush();
  }

 private:
  struct Array {
    uint8_t* data;
    size_t bytes;
  };

  const Array& make(Dtype dtype, int64_t count) {
    constexpr size_t kBytes[] = {4, 8, 4, 8, 1};
    const size_t bytes = count * kBytes[int(dtype)];
    return arrays_.emplace_back(Array{fdefast::hardware::poisoned(bytes), bytes});
  }
  static void request(const char* what, const char* name, Dtype dtype, int64_t count) {
    std::cout << what << ' ' << name << ' ' << int(dtype) << ' ' << count << std::endl;
  }
  static void receive(void* to, size_t bytes) { std::cin.read(static_cast<char*>(to), bytes); }
  template <class U>
  static U ask(const char* what, const char* name, Dtype dtype = Dtype::kUint8, int64_t count = 0) {
    request(what, name, dtype, count);
    U value{};
    receive(&value, sizeof value);
    return value;
  }

  std::deque<Array> arrays_;
};

}  // namespace

int main() {
  std::string kernel;
  for (bool is_double; std::cin >> kernel >> is_double;) {
    PipedCall call;
    std::cin >> call.limits.workers >> call.limits.shared_bytes;
    std::cin.get();
    fdefast_find_kernel(kernel.c_str(), is_double)(call);
    call.send_back();
  }
}
