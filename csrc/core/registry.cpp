// The kernels of one back end, by name.
#include <cstring>

#include "core/launch.h"

namespace {

struct Entry {
  const char* name;
  fdefast::Launcher launchers[2];
};

// Filled while the library loads, so it must need no constructor of its own.
constexpr int kCapacity = 64;
Entry entries[kCapacity];
int entry_count = 0;

}  // namespace

bool fdefast::register_kernel(const char* name, Launcher for_float, Launcher for_double) {
  require(entry_count < kCapacity, "too many kernels");
  entries[entry_count++] = {name, {for_float, for_double}};
  return true;
}

fdefast::Launcher fdefast_find_kernel(const char* name, bool is_double) {
  for (int i = 0; i < entry_count; ++i) {
    if (std::strcmp(entries[i].name, name) == 0) return entries[i].launchers[is_double];
  }
  return nullptr;
}
