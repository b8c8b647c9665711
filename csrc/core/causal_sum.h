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
    const int64_t modes = tables_.width * (kRows * sizeof(T) + group_ * sizeof(double));
    return Tile::geometry(data_, jobs_.count(data_.orders), modes, limits);
  }

  FDE_DEVICE void operator()(Team& team) const {
    Tile& tile = *reinterpret_cast<Tile*>(team.shared);
    T* modes = reinterpret_cast<T*>(team.shared + sizeof(Tile));
    double* carry = reinterpret_cast<double*>(modes + kRows * tables_.width);
    const bool has_modes = chunks_ > 1 || has_start_;
    jobs_.each(team, data_.orders, [&](const Job& job) {
      const int members = int(lesser<int64_t>(group_, data_.series - job.group * group_));
      tile.locate(team, data_, job.order, job.group * group_, members);
      if (has_modes) begin(team, job, members, tile, carry);
      const int64_t span = jobs_.segment_length * depth_;
      const int64_t end = lesser(chunks_, (job.segment + 1) * span);
      for (int64_t chunk = job.segment * span; chunk < end; chunk += depth_) {
        const int depth = int(lesser<int64_t>(depth_, end - chunk)), rows = depth * members;
        tile.read(team, data_, chunk * kChunk - padding_, members, rows);
        if (has_modes) {
          fold(team, tile, modes, rows);
          scan(team, job.order, members, depth, modes, carry);
          team.sync();
        }
        if (!jobs_.sums) continue;
        unfold(team, job.order, tile, has_modes ? tables_.modes : 0, modes, rows);
        if (has_start_ && data_.adjoint && chunk + depth == chunks_) {
          add_start(team, job.order, members, tile.sums[rows - members], carry);
          team.sync();
        }
        tile.write(team, data_, jobs_.output, rows);
      }
      if (!jobs_.sums) keep_totals(team, job, members, carry);
      if (jobs_.sums && job.segment == 0) tile.write_empty_sums(team, data_, jobs_.output, members);
    });
  }

 private:
  using Tile = CausalTile<T>;
  using Patch = typename Tile::Patch;
  using Wide = Pack<double>;
  using Job = typename CausalJobs<T>::Job;
  static constexpr int kRows = Tile::kRows;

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

  FDE_DEVICE void keep_totals(Team& team, const Job& job, int members, const double* carry) const {
    each_mode(team, members, [&](int s, int q) {
      store(totals(job, s) + job.segment * tables_.width + q, load(carry + s * tables_.width + q));
    });
  }

  FDE_DEVICE void fold(Team& team, const Tile& tile, T* modes, int rows) const {
    const int width = tables_.width, length = tables_.length;
    Tile::each_patch(team, rows, width, modes, width, false,
                     [&](Patch& sums, int row, int q, int own) {
                       const T* powers = tables_.fold() + q + own;
                       if (q + kStrip<T> < width) {
                         Tile::template multiply<0, 2>(sums, tile.values[row], Tile::kPitch, powers,
                                                       width, 0, length);
                       } else {
                         Tile::template multiply<0, 1>(sums, tile.values[row], Tile::kPitch, powers,
                                                       width, 0, length);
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
    auto body = [&](Patch& sums, int row, int first, int own) {
      Tile::template multiply<0, 2>(sums, modes + row * width, width,
                                    tables_.unfold() + first + own, kChunk, 0, count);
      // Row k of the Toeplitz matrix is its row 0, moved k places.
      tile.multiply_causally(sums, row, first, own, tables_.near(order), -1, length);
    };
    Tile::each_patch(team, rows, length, tile.sums[0], Tile::kPitch, false, body);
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
      sums[s * Tile::kPitch + tables_.length - 1] += T(sum_lanes(sum));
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
