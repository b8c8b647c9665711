// An array that grows without moving much of what it holds, which for a tape could take seconds.
#pragma once

#include "collocation/basics.h"

namespace fdefast::collocation {

template <class T>
class Chunks {
 public:
  using Item = T;
  static constexpr size_t kChunk = 1 << 17;  // items

  size_t size() const { return size_; }

  // `count` items, and zeros after them up to `padded`.
  template <class U>
  void append(const U* items, size_t count, size_t padded) {
    if (last_.size() + padded > kChunk) {
      full_.push_back(std::exchange(last_, {}));
      last_.reserve(greater(padded, kChunk));
    }
    last_.insert(last_.end(), items, items + count);
    last_.resize(last_.size() + padded - count);
    size_ += padded;
  }

  // Frees each chunk once it is copied, and then calls poll().
  template <class F>
  T* move_to(T* to, F poll) {
    for (std::vector<T>& chunk : full_) {
      to = std::copy(chunk.begin(), chunk.end(), to);
      chunk = std::vector<T>();
      poll();
    }
    to = std::copy(last_.begin(), last_.end(), to);
    *this = {};
    return to;
  }

 private:
  std::vector<std::vector<T>> full_;
  std::vector<T> last_;
  size_t size_ = 0;
};

}  // namespace fdefast::collocation
