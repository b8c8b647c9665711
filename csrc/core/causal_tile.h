// Chunks of series in shared memory or the L1 cache, and the matrix products on them. These are the
// inner loops of the whole-sequence sums, and the only part that differs between CPU and GPU.
#pragma once

#include "core/causal_layout.h"

namespace fdefast {

// The most steps in a chunk. A step costs half of this within its chunk, and the scan less for it.
constexpr int kChunk = 64;

// Row c * members + s is chunk c of series s. Whatever changes the tile ends with a barrier.
template <class T>
struct alignas(64) CausalTile {
  using V = Pack<T>;
  using Series = CausalSeries<T>;

  static constexpr int kRows = 32, kThreads = 128;
  // The GPU reads shared memory 16 bytes at a time, and spreads a column over its banks.
  static constexpr int kRun = 16 / sizeof(T), kPitch = kChunk + (Team::kOnGpu ? kRun : 0);
  // A member keeps this many rows of two packs in registers.
  static constexpr int kBand = Team::kOnGpu || sizeof(V) == 64 ? 8 : 4;
  using Patch = V[kBand][2];

  T values[kRows][kPitch], sums[kRows][kPitch];
  int64_t first_input[kRows], first_output[kRows];  // of each series
  // A row's steps begin .. end - 1 exist, and step i lies i strides from `input` and `output`.
  int64_t input[kRows], output[kRows];
  int begin[kRows], end[kRows];

  // For a tile with `more_bytes` of shared memory after it.
  static Geometry geometry(const Series& data, int64_t jobs, int64_t more_bytes,
                           const Limits& limits) {
    const int64_t tasks =
        Team::kOnGpu ? 64 * limits.workers : spread(data.output_count(), 1 << 14, limits).tasks;
    return {lesser(tasks, jobs), kThreads, int64_t(sizeof(CausalTile)) + more_bytes};
  }

  // Turns to `members` series, from `first` on.
  FDE_DEVICE void locate(Team& team, const Series& data, int64_t order, int64_t first,
                         int members) {
    for (int s = team.rank; s < members; s += team.size) {
      first_input[s] = data.first_input(order, first + s);
      first_output[s] = data.first_output(order, first + s);
    }
    team.sync();
  }

  // Fills `rows` rows of `values` from step `first` on, with zeros where there is no step.
  FDE_DEVICE void read(Team& team, const Series& data, int64_t first, int members, int rows) {
    for (int row = team.rank, chunk = row / members, s = row % members; row < kRows;
         row += team.size) {
      const int64_t step = first + chunk * kChunk;
      input[row] = first_input[s] + step * data.stride();
      output[row] = first_output[s] + step * data.stride();
      begin[row] = step < 0 ? int(-step) : 0;
      end[row] = row < rows ? int(lesser<int64_t>(kChunk, data.steps - step)) : 0;
      if (++s == members) s = 0, ++chunk;  // the GPU has a thread for each row
    }
    team.sync();
    const T* from = data.input;
    const int64_t next = data.takes_differences() ? data.inner : 0;
    if constexpr (Team::kOnGpu) {
      T loaded[kPlaces];  // all of a thread's loads are in flight at once
      each_place(team, data, [&](int k, int row, int i, bool exists) {
        const int64_t at = input[row] + i * data.stride();
        loaded[k] = !exists ? T(0) : next ? from[at + next] - from[at] : from[at];
      });
      each_place(team, data, [&](int k, int row, int i, bool) { values[row][i] = loaded[k]; });
    } else {
      read_packs(data, rows, [=](int64_t at, int count) {
        return next ? load(from + at + next, count) - load(from + at, count)
                    : load(from + at, count);
      });
    }
    team.sync();
  }

  // Writes `sums` to the steps that were read last.
  FDE_DEVICE void write(Team& team, const Series& data, T* to, int rows) const {
    if constexpr (Team::kOnGpu) {
      each_place(team, data, [&](int, int row, int i, bool exists) {
        if (exists) to[output[row] + i * data.stride()] = sums[row][i];
      });
    } else {
      write_packs(data, to, rows);
    }
    team.sync();
  }

  // Each series belongs to the member that located it, so no barrier is needed.
  FDE_DEVICE void write_empty_sums(Team& team, const Series& data, T* to, int members) const {
    for (int s = team.rank; !data.adjoint && s < members; s += team.size)
      to[first_output[s] - data.inner] = 0;
  }

  // sums[r][p] += left[r][k] * (strip p of right's row k), for begin <= k < end and First <= p <
  // Last. With Causal, lane l of strip First skips k > step[l], so not even a NaN reaches the past.
  template <int First, int Last, bool Causal = false>
  FDE_DEVICE static void multiply(Patch& sums, const T* left, int left_pitch, const T* right,
                                  int right_pitch, int begin, int end, V step = V{}) {
    constexpr int kUnrolled = Team::kOnGpu ? kRun : 1;
    FDE_UNROLL_ON_GPU_BY((sizeof(T) == 8 ? 4 : 1))
    for (int run = begin; run < end; run += kUnrolled) {
      struct alignas(kUnrolled * sizeof(T)) Run {
        T at[kUnrolled];
      } x[kBand];
      FDE_UNROLL
      for (int r = 0; r < kBand; ++r)
        x[r] = *reinterpret_cast<const Run*>(left + r * left_pitch + run);
      FDE_UNROLL
      for (int k = 0; k < kUnrolled; ++k) {
        FDE_UNROLL
        for (int p = First; p < Last; ++p) {
          const V weight = load(right + (run + k) * right_pitch + p * kStrip<T>);
          FDE_UNROLL
          for (int r = 0; r < kBand; ++r) {
            const V sum = sums[r][p] + weight * x[r].at[k];
            sums[r][p] = Causal && p == First ? select(step >= T(run + k), sum, sums[r][p]) : sum;
          }
        }
      }
    }
  }

  // Adds a patch of the product of `values` and an upper triangular matrix of `length` rows.
  FDE_DEVICE void multiply_causally(Patch& patch, int row, int first, int own, const T* matrix,
                                    int pitch, int length) const {
    const T *left = values[row], *right = matrix + first + own;
    const V step = make_pack<T>([&](int i) { return T(first + own + i); });
    const int second = first + kStrip<T>;
    multiply<0, 2>(patch, left, kPitch, right, pitch, 0, first);
    multiply<0, 2, true>(patch, left, kPitch, right, pitch, first, lesser(second, length), step);
    multiply<1, 2, true>(patch, left, kPitch, right, pitch, second,
                         lesser(second + kStrip<T>, length), step + T(kStrip<T>));
  }

  // Calls body(patch, row, first column, this member's place in a strip) for each of its patches of
  // the matrix `to`, and stores them. They start from zero, unless it is to `add` to the matrix.
  template <class F>
  FDE_DEVICE static void each_patch(Team& team, int rows, int columns, T* to, int pitch, bool add,
                                    F body) {
    const int own = team.rank % kAbreast;
    for (int row = team.rank / kAbreast * kBand; row < rows; row += team.size / kAbreast * kBand) {
      for (int column = 0; column < columns; column += 2 * kStrip<T>) {
        T* at = to + row * pitch + column + own;
        const bool both = column + kStrip<T> < columns;
        Patch patch;
        FDE_UNROLL
        for (int r = 0; r < kBand; ++r) {
          patch[r][0] = add ? load(at + r * pitch) : V{};
          patch[r][1] = add && both ? load(at + r * pitch + kStrip<T>) : V{};
        }
        body(patch, row, column, own);
        FDE_UNROLL
        for (int r = 0; r < kBand; ++r) {
          store(at + r * pitch, patch[r][0]);
          if (both) store(at + r * pitch + kStrip<T>, patch[r][1]);
        }
      }
    }
    team.sync();
  }

 private:
  static constexpr int kPlaces = kRows * kChunk / kThreads, kSide = kLanes<T>;

  // On the GPU: calls body(k, row, i, whether that step exists) for a thread's k-th place in the
  // tile. A warp runs along whichever axis is contiguous.
  template <class F>
  FDE_DEVICE void each_place(Team& team, const Series& data, F body) const {
    const bool along_rows = data.inner == 1;
    const int row = along_rows ? team.rank / kChunk : team.rank % kRows;
    const int i = along_rows ? team.rank % kChunk : team.rank / kRows;
    FDE_UNROLL
    for (int k = 0; k < kPlaces; ++k) {
      const int r = row + (along_rows ? k * (kThreads / kChunk) : 0);
      const int j = i + (along_rows ? 0 : k * (kThreads / kRows));
      body(k, r, j, begin[r] <= j && j < end[r]);
    }
  }

  // The rest serves the CPU. Where a pack of rows lies side by side in memory, it moves in squares.
  FDE_DEVICE bool side_by_side(const Series& data, const int64_t* offsets, int row,
                               int rows) const {
    if (data.inner < kSide || row % kSide || row + kSide > rows) return false;
    for (int k = 1; k < kSide; ++k) {
      if (offsets[row + k] != offsets[row] + k) return false;
    }
    return true;
  }

  FDE_DEVICE static V reversed(V pack) {
    return make_pack<T>([&](int i) { return lane(pack, kSide - 1 - i); });
  }

  // fetch(offset, count) gives that many neighbours in memory.
  template <class F>
  FDE_OUTLINE void read_packs(const Series& data, int rows, F fetch) {
    const int64_t stride = data.stride();
    for (int row = 0; row < round_up(rows, kBand); ++row) {
      const int first = begin[row], last = end[row];
      const int64_t at = input[row];
      T* to = values[row];
      if (side_by_side(data, input, row, rows)) {
        for (int i = 0; i < last; i += kSide) {
          V square[kSide];
          FDE_UNROLL
          for (int k = 0; k < kSide; ++k)
            square[k] = first <= i + k && i + k < last ? fetch(at + (i + k) * stride, kSide) : V{};
          transpose_square(square);
          FDE_UNROLL
          for (int k = 0; k < kSide; ++k) store(to + k * kPitch + i, square[k]);
        }
        for (int k = 0; k < kSide; ++k) clear(to + k * kPitch, round_up(last, kSide));
        row += kSide - 1;
        continue;
      }
      if (last - first < kChunk) clear(to, 0);
      int i = first;
      for (; stride == 1 && i < last; i += kSide) store(to + i, fetch(at + i, last - i));
      for (; stride == -1 && i + kSide <= last; i += kSide)
        store(to + i, reversed(fetch(at - i - (kSide - 1), kSide)));
      for (; i < last; ++i) to[i] = lane(fetch(at + i * stride, 1), 0);
    }
  }

  FDE_DEVICE static void clear(T* row, int first) {
    for (int i = first; i < kChunk; i += kSide) store(row + i, V{});
  }

  FDE_OUTLINE void write_packs(const Series& data, T* to, int rows) const {
    const int64_t stride = data.stride();
    for (int row = 0; row < rows; ++row) {
      const int first = begin[row], last = end[row];
      const int64_t at = output[row];
      const T* from = sums[row];
      if (side_by_side(data, output, row, rows)) {
        for (int i = 0; i < last; i += kSide) {
          V square[kSide];
          FDE_UNROLL
          for (int k = 0; k < kSide; ++k) square[k] = load(from + k * kPitch + i);
          transpose_square(square);
          FDE_UNROLL
          for (int k = 0; k < kSide; ++k) {
            if (first <= i + k && i + k < last) store(to + (at + (i + k) * stride), square[k]);
          }
        }
        row += kSide - 1;
        continue;
      }
      int i = first;
      for (; stride == 1 && i < last; i += kSide) store(to + at + i, load(from + i), last - i);
      for (; stride == -1 && i + kSide <= last; i += kSide)
        store(to + (at - i - (kSide - 1)), reversed(load(from + i)));
      for (; i < last; ++i) to[at + i * stride] = from[i];
    }
  }
};

}  // namespace fdefast
