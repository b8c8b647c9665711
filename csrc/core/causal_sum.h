// The history sum over whole sequences on an even grid, in time linear in their length.
//
// Series are cut into chunks, and a tile of chunks goes through three steps in shared memory or the
// L1 cache: fold each chunk into modes, scan the modes from chunk to chunk, and make each chunk's
// sums from its own steps and the modes at its start. The first and last are matrix products.
#pragma once

#include "core/causal_tables.h"

namespace fdefast {

template <class T>
class CausalSum {
 public:
  explicit CausalSum(Call& call)
      : data_(call), tables_(call), has_start_(call.integer("rule") == kTrapezoid) {
    chunks_ = ceil_div(data_.steps, tables_.length);
    padding_ = data_.adjoint ? int(chunks_ * tables_.length - data_.steps) : 0;
    // Where time is not the last axis, it is neighbouring series that share cache lines.
    const int64_t deep = data_.inner == 1 ? lesser<int64_t>(chunks_, kRows)
                                          : kRows / lesser<int64_t>(data_.inner, kRows);
    group_ = int(lesser(data_.series, kRows / lesser(deep, chunks_)));
    depth_ = kRows / group_;
    const int64_t tiles = ceil_div(chunks_, depth_), workers = call.limits.workers;
    // Two launches fold everything twice, which pays only on long series.
    const int64_t most = Team::kOnGpu ? (tiles > 2 ? 256 : 1) : tiles / 32;
    jobs_ = CausalJobs<T>(call, data_, group_, tables_.width, tiles,
                          Team::kOnGpu ? 4 * workers : workers, most);
  }

  Geometry geometry(const Limits& limits) const {
    const int64_t jobs = jobs_.count(data_.orders);
    const int64_t tasks = Team::kOnGpu
                              ? lesser(jobs, 64 * limits.workers)
                              : lesser(jobs, spread(data_.output_count(), 1 << 14, limits).tasks);
    const int64_t modes = tables_.width * (kRows * sizeof(T) + group_ * sizeof(double));
    return {tasks, kThreads, int64_t(sizeof(Tile)) + modes};
  }

  FDE_DEVICE void operator()(Team& team) const {
    Tile& tile = *reinterpret_cast<Tile*>(team.shared);
    T* modes = reinterpret_cast<T*>(team.shared + sizeof(Tile));
    double* carry = reinterpret_cast<double*>(modes + kRows * tables_.width);
    const bool has_modes = chunks_ > 1 || has_start_;
    jobs_.each(team, data_.orders, [&](const Job& job) {
      const int members = int(lesser<int64_t>(group_, data_.series - job.group * group_));
      team.sync();
      for (int s = team.rank; s < members; s += team.size) {
        tile.first_input[s] = data_.first_input(job.order, job.group * group_ + s);
        tile.first_output[s] = data_.first_output(job.order, job.group * group_ + s);
      }
      team.sync();
      if (has_modes) begin(team, job, members, tile, carry);
      const int64_t span = jobs_.segment_length * depth_;
      const int64_t end = lesser(chunks_, (job.segment + 1) * span);
      for (int64_t chunk = job.segment * span; chunk < end; chunk += depth_) {
        const int depth = int(lesser<int64_t>(depth_, end - chunk)), rows = depth * members;
        place_rows(team, tile, chunk, members, rows);
        team.sync();
        read(team, tile, rows);
        team.sync();
        if (has_modes) {
          fold(team, tile, modes, rows);
          team.sync();
          scan(team, job.order, members, depth, modes, carry);
          team.sync();
        }
        if (!jobs_.sums) continue;
        unfold(team, job.order, tile, has_modes ? tables_.modes : 0, modes, rows);
        team.sync();
        if (has_start_ && data_.adjoint && chunk + depth == chunks_) {
          add_start(team, job.order, members, tile.sums[rows - members], carry);
          team.sync();
        }
        write(team, tile, rows);
        team.sync();
      }
      finish(team, job, members, tile, carry);
    });
  }

 private:
  using V = Pack<T>;
  using Wide = Pack<double>;
  using Job = typename CausalJobs<T>::Job;

  // A tile has kRows chunks. Each member keeps kBand rows of two packs in registers.
  static constexpr int kRows = 32, kThreads = 128;
  static constexpr int kBand = Team::kOnGpu || kStrip<T> * sizeof(T) == 64 ? 8 : 4;
  // The GPU reads shared memory 16 bytes at a time, and spreads a column over its banks.
  static constexpr int kRun = 16 / sizeof(T), kPitch = kChunk + (Team::kOnGpu ? kRun : 0);

  // Row c * members + s is chunk c of series s. Its steps begin .. end - 1 exist, and step i lies
  // i strides from `input` and `output`.
  struct alignas(64) Tile {
    T values[kRows][kPitch], sums[kRows][kPitch];
    int64_t first_input[kRows], first_output[kRows], input[kRows], output[kRows];
    int begin[kRows], end[kRows];
  };

  // Calls body(s, q) for every pack of modes of every series, always in the same member.
  template <class F>
  FDE_DEVICE void each_mode(Team& team, int members, F body) const {
    if constexpr (Team::kOnGpu) {
      team.each<double>(members * tables_.width,
                        [&](int index) { body(index / tables_.width, index % tables_.width); });
    } else {
      for (int s = 0; s < members; ++s)
        team.each<double>(tables_.width, [&](int q) { body(s, q); });
    }
  }

  FDE_DEVICE double* totals(const Job& job, int s) const {
    const int64_t series = job.order * data_.series + job.group * group_ + s;
    return jobs_.totals + series * (jobs_.segments - 1) * tables_.width;
  }

  // Sets the modes at the start of a segment.
  FDE_DEVICE void begin(Team& team, const Job& job, int members, Tile& tile, double* carry) const {
    each_mode(team, members, [&](int s, int q) {
      Wide mode{};
      if (has_start_ && !data_.adjoint && job.segment == 0) {
        mode = load(tables_.start(false) + q) * double(data_.input[tile.first_input[s]]);
      }
      if (jobs_.sums && job.segment > 0) {
        Wide decay = splat(1.0), factor = load(tables_.decay() + q);
        for (int64_t n = jobs_.segment_length * depth_; n > 0; n /= 2, factor *= factor) {
          if (n % 2) decay *= factor;
        }
        const double* earlier = totals(job, s) + q;
        FDE_UNROLL_BY(16)
        for (int k = 0; k < int(job.segment); ++k)
          mode = mode * decay + load(earlier + k * tables_.width);
      }
      store(carry + s * tables_.width + q, mode);
    });
  }

  FDE_DEVICE void finish(Team& team, const Job& job, int members, Tile& tile, double* carry) const {
    if (!jobs_.sums) {
      each_mode(team, members, [&](int s, int q) {
        store(totals(job, s) + job.segment * tables_.width + q,
              load(carry + s * tables_.width + q));
      });
    } else if (!data_.adjoint && job.segment == 0) {
      for (int s = team.rank; s < members; s += team.size)
        jobs_.output[tile.first_output[s] - data_.inner] = 0;
    }
  }

  FDE_DEVICE void place_rows(Team& team, Tile& tile, int64_t chunk, int members, int rows) const {
    for (int row = team.rank; row < kRows; row += team.size) {
      const int64_t step = (chunk + row / members) * tables_.length - padding_;
      tile.input[row] = tile.first_input[row % members] + step * data_.stride();
      tile.output[row] = tile.first_output[row % members] + step * data_.stride();
      tile.begin[row] = step < 0 ? padding_ : 0;
      tile.end[row] = row < rows ? int(lesser<int64_t>(tables_.length, data_.steps - step)) : 0;
    }
  }

  // Calls body(row, i, offset of step i) for every step in the tile, in the order of memory.
  template <class F>
  FDE_DEVICE void each_step_on_cpu(const Tile& tile, int rows, F body) const {
    const int64_t stride = data_.stride();
    auto along_rows = [&](auto unit) {
      for (int row = 0; row < rows; ++row) {
        for (int i = tile.begin[row], end = tile.end[row]; i < end; ++i) body(row, i, i * unit());
      }
    };
    if (stride == 1) return along_rows([] { return int64_t(1); });
    if (stride == -1) return along_rows([] { return int64_t(-1); });
    for (int i = 0; i < tables_.length; ++i) {
      for (int row = 0; row < rows; ++row) {
        if (tile.begin[row] <= i && i < tile.end[row]) body(row, i, i * stride);
      }
    }
  }

  // Calls body(k, row, i, whether that step exists) for a thread's k-th place in the tile. A warp
  // runs along whichever axis is contiguous.
  static constexpr int kPlaces = kRows * kChunk / kThreads;
  template <class F>
  FDE_DEVICE void each_place_on_gpu(Team& team, const Tile& tile, F body) const {
    const bool along_rows = data_.inner == 1;
    const int row = along_rows ? team.rank / kChunk : team.rank % kRows;
    const int i = along_rows ? team.rank % kChunk : team.rank / kRows;
    FDE_UNROLL
    for (int k = 0; k < kPlaces; ++k) {
      const int r = row + (along_rows ? k * (kThreads / kChunk) : 0);
      const int j = i + (along_rows ? 0 : k * (kThreads / kRows));
      body(k, r, j, tile.begin[r] <= j && j < tile.end[r]);
    }
  }

  FDE_DEVICE void read(Team& team, Tile& tile, int rows) const {
    const T* input = data_.input;
    if constexpr (Team::kOnGpu) {
      T values[kPlaces];  // all of a thread's loads are in flight at once
      each_place_on_gpu(team, tile, [&](int k, int row, int i, bool exists) {
        values[k] = exists ? input[tile.input[row] + i * data_.stride()] : T(0);
      });
      each_place_on_gpu(team, tile,
                        [&](int k, int row, int i, bool) { tile.values[row][i] = values[k]; });
    } else {
      for (int row = 0; row < round_up(rows, kBand); ++row) {
        if (tile.end[row] - tile.begin[row] == kChunk) continue;
        for (int i = 0; i < tables_.length; i += kLanes<T>) store(tile.values[row] + i, V{});
      }
      each_step_on_cpu(tile, rows, [&](int row, int i, int64_t offset) {
        tile.values[row][i] = input[tile.input[row] + offset];
      });
    }
  }

  FDE_DEVICE void write(Team& team, const Tile& tile, int rows) const {
    T* output = jobs_.output;
    if constexpr (Team::kOnGpu) {
      each_place_on_gpu(team, tile, [&](int, int row, int i, bool exists) {
        if (exists) output[tile.output[row] + i * data_.stride()] = tile.sums[row][i];
      });
    } else {
      each_step_on_cpu(tile, rows, [&](int row, int i, int64_t offset) {
        output[tile.output[row] + offset] = tile.sums[row][i];
      });
    }
  }

  // sums[r][p] += left[r][k] * (strip p of right's row k), for begin <= k < end and First <= p <
  // Last. With Causal, lane l of strip First skips k > step[l], so not even a NaN reaches the past.
  template <int First, int Last, bool Causal = false>
  FDE_DEVICE static void multiply(V (&sums)[kBand][2], const T* left, int left_pitch,
                                  const T* right, int right_pitch, int begin, int end,
                                  V step = V{}) {
    constexpr int kUnrolled = Team::kOnGpu ? kRun : 1;
    FDE_UNROLL_BY(1)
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

  // Calls body(sums, row, column) for each of this member's patches, and stores the sums.
  template <class F>
  FDE_DEVICE static void each_patch(Team& team, int rows, int columns, T* to, int pitch, F body) {
    const int own = team.rank % kAbreast;
    for (int row = team.rank / kAbreast * kBand; row < rows; row += team.size / kAbreast * kBand) {
      for (int column = 0; column < columns; column += 2 * kStrip<T>) {
        V sums[kBand][2] = {};
        body(sums, row, column, own);
        FDE_UNROLL
        for (int r = 0; r < kBand; ++r) {
          T* at = to + (row + r) * pitch + column + own;
          store(at, sums[r][0]);
          if (column + kStrip<T> < columns) store(at + kStrip<T>, sums[r][1]);
        }
      }
    }
  }

  FDE_DEVICE void fold(Team& team, const Tile& tile, T* modes, int rows) const {
    const int width = tables_.width, length = tables_.length;
    each_patch(team, rows, width, modes, width, [&](V(&sums)[kBand][2], int row, int q, int own) {
      const T* powers = tables_.fold() + q + own;
      if (q + kStrip<T> < width) {
        multiply<0, 2>(sums, tile.values[row], kPitch, powers, width, 0, length);
      } else {
        multiply<0, 1>(sums, tile.values[row], kPitch, powers, width, 0, length);
      }
    });
  }

  // Replaces each chunk's own modes with the amplitudes of all that came before it. The carry is
  // double: it adds up a million small terms, and decays by less than float resolves.
  FDE_DEVICE void scan(Team& team, int64_t order, int members, int depth, T* modes,
                       double* carry) const {
    const int width = tables_.width;
    each_mode(team, members, [&](int s, int q) {
      const Wide decay = load(tables_.decay() + q), gain = load(tables_.gain(order) + q);
      Wide mode = load(carry + s * width + q);
      T* at = modes + s * width + q;
      for (int c = 0; c < depth; ++c, at += members * width) {
        const Wide own = make_pack<double>([&](int i) { return double(at[i]); });
        const Wide amplitude = gain * mode;
        for (int i = 0; i < kLanes<double>; ++i) at[i] = T(lane(amplitude, i));
        mode = mode * decay + own;
      }
      store(carry + s * width + q, mode);
    });
  }

  FDE_DEVICE void unfold(Team& team, int64_t order, Tile& tile, int count, const T* modes,
                         int rows) const {
    const int width = tables_.width, length = tables_.length;
    auto body = [&](V(&sums)[kBand][2], int row, int first, int own) {
      multiply<0, 2>(sums, modes + row * width, width, tables_.unfold() + first + own, kChunk, 0,
                     count);
      // Row k of the Toeplitz matrix is its row 0, moved k places.
      const T *values = tile.values[row], *near = tables_.near(order) + first + own;
      const V step = make_pack<T>([&](int i) { return T(first + own + i); });
      const int second = first + kStrip<T>;
      multiply<0, 2>(sums, values, kPitch, near, -1, 0, first);
      multiply<0, 2, true>(sums, values, kPitch, near, -1, first, lesser(second, length), step);
      multiply<1, 2, true>(sums, values, kPitch, near, -1, second,
                           lesser(second + kStrip<T>, length), step + T(kStrip<T>));
    };
    each_patch(team, rows, length, tile.sums[0], kPitch, body);
  }

  // x_0 has a weight of its own in every trapezoid sum. The adjoint pads its first chunk, so that
  // x_0 ends the last one, whose rows are `sums`.
  FDE_DEVICE void add_start(Team& team, int64_t order, int members, T* sums,
                            const double* carry) const {
    for (int s = team.rank; s < members; s += team.size) {
      Wide sum{};
      for (int q = 0; q < tables_.modes; q += kLanes<double>) {
        sum += load(tables_.start(true) + q) * load(tables_.gain(order) + q) *
               load(carry + s * tables_.width + q);
      }
      sums[s * kPitch + tables_.length - 1] += T(sum_lanes(sum));
    }
  }

  CausalSeries<T> data_;
  ChunkTables<T> tables_;
  CausalJobs<T> jobs_;  // in units of tiles
  bool has_start_;
  int64_t chunks_;
  int padding_;        // steps that the first chunk lacks
  int group_, depth_;  // series in a tile, and chunks of each
};

}  // namespace fdefast
