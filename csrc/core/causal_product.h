// The history sum over many short series, as a product with the triangular matrix of its weights.
#pragma once

#include "core/causal_short.h"

namespace fdefast {

template <class T>
class CausalProduct {
 public:
  explicit CausalProduct(Call& call)
      : data_(call),
        size_(int(round_up(data_.steps, kChunk))),
        matrix_(call.array<T>("matrix", data_.orders * size_ * size_)),
        is_short_(!Team::kOnGpu && call.integer("short") && size_ == kChunk),
        jobs_(call, data_, is_short_ ? Short::kMembers : Tile::kRows, 0, 1, 1, 1) {
    require(data_.steps < (1 << 15), "too many steps for a matrix");
  }

  Geometry geometry(const Limits& limits) const {
    return Tile::geometry(data_, jobs_.count(data_.orders), is_short_ ? sizeof(Short) : 0, limits);
  }

  FDE_DEVICE void operator()(Team& team) const {
    if constexpr (!Team::kOnGpu) {
      if (is_short_) return sum_short_series(team);
    }
    Tile& tile = *reinterpret_cast<Tile*>(team.shared);
    jobs_.each(team, data_.orders, [&](const typename CausalJobs<T>::Job& job) {
      const int64_t first_series = job.group * Tile::kRows;
      const int rows = int(lesser<int64_t>(Tile::kRows, data_.series - first_series));
      tile.locate(team, data_, job.order, first_series, rows);
      for (int to = 0; to < size_; to += kChunk) {
        const int length = lesser(kChunk, int(data_.steps) - to);
        for (int from = 0; from <= to; from += kChunk) {
          const T* block = matrix_ + (job.order * size_ + from) * size_ + to;
          auto add = [&](typename Tile::Patch& sums, int row, int first, int own) {
            if (from == to)
              return tile.multiply_causally(sums, row, first, own, block, size_, length);
            Tile::template multiply<0, 2>(sums, tile.values[row], Tile::kPitch, block + first + own,
                                          size_, 0, kChunk);
          };
          tile.read(team, data_, from, rows, rows);
          Tile::each_patch(team, rows, length, tile.sums[0], Tile::kPitch, from > 0, add);
        }
        tile.write(team, data_, jobs_.output, rows);
      }
      tile.write_empty_sums(team, data_, jobs_.output, rows);
    });
  }

 private:
  using Tile = CausalTile<T>;
  using Short = ShortSeries<T>;

  FDE_DEVICE void sum_short_series(Team& team) const {
    jobs_.each(team, data_.orders, [&](const typename CausalJobs<T>::Job& job) {
      const int64_t first = job.group * Short::kMembers;
      const int members = int(lesser<int64_t>(Short::kMembers, data_.series - first));
      reinterpret_cast<Short*>(team.shared)
          ->sum(data_, job.order, first, members, matrix_ + job.order * kChunk * kChunk,
                jobs_.output);
    });
  }

  CausalSeries<T> data_;
  int size_;
  const T* matrix_;  // [orders][input][output], both in the order of work and padded with zeros
  bool is_short_;
  CausalJobs<T> jobs_;
};

}  // namespace fdefast
