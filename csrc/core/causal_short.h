// The CPU's product for series of one chunk at most. Each lane takes a series, so none is padded to
// a chunk, and series that lie side by side in memory need no transposing.
#pragma once

#include "core/causal_tile.h"

namespace fdefast {

template <class T>
class alignas(64) ShortSeries {
 public:
  static constexpr int kMembers = 128;  // enough for each step to be a long run in memory

  // Sums `members` series from `first` on. `matrix` is [kChunk][kChunk], as in CausalProduct.
  FDE_DEVICE void sum(const CausalSeries<T>& data, int64_t order, int64_t first, int members,
                      const T* matrix, T* output) {
    const int steps = int(data.steps), packs = ceil_div(members, kSide);
    locate(data, order, first, members);
    for (int p = 0; p < round_up(packs, kPacks); ++p) {
      for (int i = p < packs ? steps : 0; i < round_up(steps, kSteps); ++i) at(p, i) = V{};
    }
    const int64_t stride = data.stride(), next = data.takes_differences() ? data.inner : 0;
    for (int i = 0; i < steps; ++i) {
      const T* from = data.input + i * stride;
      for (int p = 0; p < packs; ++p)
        at(p, i) = next ? read(from + next, p) - read(from, p) : read(from, p);
    }
    for (int p = 0; p < packs; p += kPacks) multiply(values_[p / kPacks], matrix, steps);
    for (int i = data.adjoint ? 0 : -1; i < steps; ++i) {
      for (int p = 0; p < packs; ++p) write(output + i * stride, p, i < 0 ? V{} : at(p, i));
    }
  }

 private:
  using V = Pack<T>;
  static constexpr int kSide = kLanes<T>, kSteps = 4, kPacks = sizeof(V) == 64 ? 4 : 2;

  FDE_DEVICE V& at(int pack, int step) { return values_[pack / kPacks][step][pack % kPacks]; }

  // Spare lanes repeat the last series.
  FDE_DEVICE void locate(const CausalSeries<T>& data, int64_t order, int64_t first, int members) {
    for (int s = 0, packs = 0; s < members; s += kSide, ++packs) {
      const int64_t index = first + s;
      is_run_[packs] = data.inner > 1 && index % data.inner + kSide <= data.inner;
      for (int k = 0; k < (is_run_[packs] ? 1 : kSide); ++k) {
        input_[s + k] = data.first_input(order, first + lesser(s + k, members - 1));
        output_[s + k] = data.first_output(order, first + lesser(s + k, members - 1));
      }
    }
  }

  FDE_DEVICE V read(const T* from, int pack) const {
    const int64_t* places = input_ + pack * kSide;
    if (is_run_[pack]) return load(from + *places);
    return make_pack<T>([&](int k) { return from[places[k]]; });
  }

  FDE_DEVICE void write(T* to, int pack, V value) const {
    const int64_t* places = output_ + pack * kSide;
    if (is_run_[pack]) return store(to + *places, value);
    for (int k = 0; k < kSide; ++k) to[places[k]] = lane(value, k);
  }

  // In place, from the last steps to the first. No sum touches a later step, not even times zero.
  static FDE_DEVICE void multiply(V (*values)[kPacks], const T* matrix, int steps) {
    for (int first = round_up(steps, kSteps) - kSteps; first >= 0; first -= kSteps) {
      V sums[kSteps][kPacks] = {};
      auto add = [&](int from, int earliest) __attribute__((always_inline)) {
        FDE_UNROLL
        for (int i = 0; i < kSteps; ++i) {
          FDE_UNROLL
          for (int p = 0; p < kPacks; ++p) {
            if (i >= earliest) sums[i][p] += matrix[from * kChunk + first + i] * values[from][p];
          }
        }
      };
      for (int from = 0; from < first; ++from) add(from, 0);
      FDE_UNROLL
      for (int i = 0; i < kSteps; ++i) add(first + i, i);
      FDE_UNROLL
      for (int k = 0; k < kSteps * kPacks; ++k)
        values[first + k / kPacks][k % kPacks] = sums[k / kPacks][k % kPacks];
    }
  }

  V values_[kMembers / kSide / kPacks][kChunk + 1][kPacks];  // the spare step spreads cache sets
  int64_t input_[kMembers], output_[kMembers];
  bool is_run_[kMembers / kSide];  // whether a pack's series are neighbours in memory
};

}  // namespace fdefast
