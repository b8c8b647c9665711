// Applying a quadrature rule to many intervals: placing its nodes, summing the values there, and
// the backward pass of both. Arrays are [nodes][intervals], so every access is contiguous, and each
// kernel passes over the large array once.
#pragma once

#include <limits>

#include "team.h"

namespace fdefast {

// Cuts `width` columns into tiles, one for each task. A team member keeps its packs of a tile at
// hand while the rows stream past: in registers on the GPU, and in the first cache on the CPU.
template <class T>
struct Columns {
  static constexpr int kPacks = Team::kOnGpu ? 4 : 8192 / sizeof(Pack<T>), kThreads = 128;
  static constexpr int kMembers = Team::kOnGpu ? kThreads : 1, kGroup = Team::kOnGpu ? 32 : 1;
  static constexpr int kStride = kMembers * kLanes<T>, kTile = kPacks * kStride;

  int64_t rows, width;

  explicit Columns(Call& call) : rows(call.integer("nodes")), width(call.integer("width")) {
    require(rows > 0 && width > 0, "nodes or width out of range");
  }
  FDE_INLINE int64_t tiles() const { return ceil_div(width, kTile); }
  FDE_INLINE int64_t to_next(int64_t row) const { return row + 1 < rows ? width : 0; }
  // A sum along a row is left in this many parts, which the caller adds.
  FDE_INLINE int64_t parts() const { return tiles() * (kMembers / kGroup); }

  // One pack of a tile. It reads as zero past the last column.
  struct Slot {
    int64_t column, count;

    FDE_DEVICE Pack<T> read(const T* row) const {
      return count > 0 ? load(row + column, count) : Pack<T>{};
    }
    FDE_DEVICE void write(T* row, Pack<T> value) const {
      if (count > 0) store(row + column, value, count);
    }
    // The CPU's own prefetcher cannot foresee the jump to the next row.
    FDE_DEVICE void prefetch([[maybe_unused]] const T* row) const {
#ifndef __CUDACC__
      if (!Team::kOnGpu) __builtin_prefetch(row + column, 0, 3);
#endif
    }
  };

  struct Tile {
    int64_t first, left;  // this member's first column, and the columns from there on
    int64_t part;

    // Calls body(i, slot) for this member's packs.
    template <class F>
    FDE_DEVICE void each(F body) const {
      if constexpr (Team::kOnGpu) {
        FDE_UNROLL
        for (int i = 0; i < kPacks; ++i) body(i, Slot{first + i * kStride, left - i * kStride});
      } else {
        const int full = int(lesser<int64_t>(kPacks, left / kStride));
        for (int i = 0; i < full; ++i) body(i, Slot{first + i * kStride, kStride});
        if (full < kPacks && left > full * kStride) {
          body(full, Slot{first + full * kStride, left % kStride});
        }
      }
    }
  };

  FDE_DEVICE Tile tile(const Team& team, int64_t index) const {
    const int64_t first = index * kTile + team.rank;
    return {first, width - first, index * (kMembers / kGroup) + team.rank / kGroup};
  }

  // Writes the sum of the terms of a warp, or of a vector. All members must call it.
  template <class AnyTeam>
  FDE_DEVICE static void write_part(const AnyTeam& team, T* part, Pack<T> terms) {
    T sum = sum_lanes(terms);
    if constexpr (AnyTeam::kOnGpu) sum = team.sum_over(kGroup, sum);
    if (team.rank % kGroup == 0) *part = sum;
  }
};

// placed[j][e] = base[e] + fractions[j] span[e]
template <class T>
struct PlaceNodes {
  static constexpr int kPacks = Columns<T>::kPacks;
  Columns<T> columns;
  const T *base, *span, *fractions;
  T* placed;

  explicit PlaceNodes(Call& call)
      : columns(call),
        base(call.array<T>("base", columns.width)),
        span(call.array<T>("span", columns.width)),
        fractions(call.array<T>("fractions", columns.rows)),
        placed(call.array<T>("placed", columns.rows * columns.width)) {}

  Geometry geometry(const Limits&) const { return {columns.tiles(), columns.kThreads}; }

  FDE_DEVICE void operator()(Team& team) const {
    const auto tile = columns.tile(team, team.task);
    Pack<T> from[kPacks], by[kPacks];
    tile.each([&](int i, auto slot) { from[i] = slot.read(base), by[i] = slot.read(span); });
    for (int64_t j = 0; j < columns.rows; ++j) {
      const T fraction = fractions[j];
      const int64_t ahead = columns.to_next(j);
      T* row = placed + j * columns.width;
      tile.each([&](int i, auto slot) {
        slot.prefetch(row + ahead);
        slot.write(row, from[i] + fraction * by[i]);
      });
    }
  }
};

template <class T>
struct PlaceNodesBackward {
  static constexpr int kPacks = Columns<T>::kPacks;
  Columns<T> columns;
  const T *grad, *span, *fractions;
  T *grad_base, *grad_span, *parts;  // parts: [parts][nodes], of the fractions' gradient

  explicit PlaceNodesBackward(Call& call)
      : columns(call),
        grad(call.array<T>("grad", columns.rows * columns.width)),
        span(call.array<T>("span", columns.width)),
        fractions(call.array<T>("fractions", columns.rows)),
        grad_base(call.output<T>("grad_base", columns.width)),
        grad_span(call.output<T>("grad_span", columns.width)),
        parts(call.output<T>("parts", columns.parts() * columns.rows)) {}

  Geometry geometry(const Limits&) const { return {columns.tiles(), columns.kThreads}; }

  FDE_DEVICE void operator()(Team& team) const {
    const auto tile = columns.tile(team, team.task);
    Pack<T> by[kPacks], sum[kPacks], moment[kPacks];
    tile.each([&](int i, auto slot) { by[i] = slot.read(span), sum[i] = moment[i] = Pack<T>{}; });
    for (int64_t j = 0; j < columns.rows; ++j) {
      const T fraction = fractions[j];
      const int64_t ahead = columns.to_next(j);
      const T* row = grad + j * columns.width;
      Pack<T> along{};
      tile.each([&](int i, auto slot) {
        slot.prefetch(row + ahead);
        const Pack<T> g = slot.read(row);
        sum[i] += g;
        moment[i] += fraction * g;
        // An input that does not move may have an infinite gradient.
        along += select(by[i] == 0, Pack<T>{}, by[i] * g);
      });
      columns.write_part(team, parts + tile.part * columns.rows + j, along);
    }
    tile.each([&](int i, auto slot) {
      slot.write(grad_base, sum[i]);
      slot.write(grad_span, moment[i]);
    });
  }
};

// What both directions of  total[k][e] = length[e]^power[k] sum_j weights[k][j] values[k][j][e]
// read. An empty interval gives the limit, with 0 times infinity taken as 0.
template <class T>
struct SumArguments {
  static constexpr int kPacks = Columns<T>::kPacks;
  Columns<T> columns;
  int64_t orders;
  const T *values, *weights, *length, *power;

  explicit SumArguments(Call& call)
      : columns(call),
        orders(call.integer("orders")),
        values(call.array<T>("values", orders * columns.rows * columns.width)),
        weights(call.array<T>("weights", orders * columns.rows)),
        length(call.array<T>("length", columns.width)),
        power(call.array<T>("power", orders)) {}

  Geometry geometry(const Limits&) const { return {orders * columns.tiles(), columns.kThreads}; }

  // length^power, or `if_empty`; and log length, or 0.
  FDE_DEVICE static Pack<T> factor(Pack<T> length, T power, T if_empty, Pack<T>& log_length) {
    log_length = math::log(select(length == 0, splat(T(1)), length));
    return select(length == 0, splat(power == 0 ? T(1) : if_empty), math::exp(power * log_length));
  }
};

template <class T>
struct WeightedSum : SumArguments<T> {
  using Base = SumArguments<T>;
  using Base::columns, Base::orders, Base::values, Base::weights, Base::length, Base::power;
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();
  T* total;

  explicit WeightedSum(Call& call)
      : Base(call), total(call.output<T>("total", orders * columns.width)) {}

  FDE_DEVICE void operator()(Team& team) const {
    const int64_t k = team.task / columns.tiles();
    const auto tile = columns.tile(team, team.task % columns.tiles());
    Pack<T> sum[Base::kPacks];
    tile.each([&](int i, auto) { sum[i] = Pack<T>{}; });
    for (int64_t j = 0; j < columns.rows; ++j) {
      const T weight = weights[k * columns.rows + j];
      const int64_t ahead = columns.to_next(j);
      const T* row = values + (k * columns.rows + j) * columns.width;
      tile.each([&](int i, auto slot) {
        slot.prefetch(row + ahead);
        sum[i] += weight * slot.read(row);
      });
    }
    const T exponent = power[k], if_empty = exponent < 0 ? T(kInfinity) : 0;
    tile.each([&](int i, auto slot) {
      Pack<T> log_length;
      const Pack<T> factor = Base::factor(slot.read(length), exponent, if_empty, log_length);
      slot.write(total + k * columns.width,
                 select((factor == 0) | (sum[i] == 0), Pack<T>{}, factor * sum[i]));
    });
  }
};

// Empty intervals pass on no gradient, except to the values and weights at power 0.
template <class T>
struct WeightedSumBackward : SumArguments<T> {
  using Base = SumArguments<T>;
  using Base::columns, Base::orders, Base::values, Base::weights, Base::length, Base::power;
  const T* grad;
  T *grad_values, *grad_length;  // grad_length: [orders][width]
  T* parts;                      // [parts][orders][nodes + 1]: of the weights, then of the power

  explicit WeightedSumBackward(Call& call)
      : Base(call),
        grad(call.array<T>("grad", orders * columns.width)),
        grad_values(call.array<T>("grad_values", orders * columns.rows * columns.width)),
        grad_length(call.output<T>("grad_length", orders * columns.width)),
        parts(call.output<T>("parts", columns.parts() * orders * (columns.rows + 1))) {}

  FDE_DEVICE void operator()(Team& team) const {
    const int64_t k = team.task / columns.tiles(), rows = columns.rows, width = columns.width;
    const auto tile = columns.tile(team, team.task % columns.tiles());
    const T exponent = power[k];
    T* part = parts + (tile.part * orders + k) * (rows + 1);
    Pack<T> scaled[Base::kPacks], log_length[Base::kPacks], sum[Base::kPacks];
    tile.each([&](int i, auto slot) {
      scaled[i] =
          slot.read(grad + k * width) * Base::factor(slot.read(length), exponent, 0, log_length[i]);
      sum[i] = Pack<T>{};
    });
    for (int64_t j = 0; j < rows; ++j) {
      const T weight = weights[k * rows + j];
      const int64_t ahead = columns.to_next(j);
      const T* from = values + (k * rows + j) * width;
      T* to = grad_values + (k * rows + j) * width;
      Pack<T> along{};
      // A store between the loads would hold up the next one.
      tile.each([&](int i, auto slot) {
        slot.prefetch(from + ahead);
        slot.prefetch(to + ahead);
        const Pack<T> value = slot.read(from);
        const Pack<T> term = select(scaled[i] == 0, Pack<T>{}, scaled[i] * value);
        sum[i] += weight * term;
        along += term;
      });
      tile.each([&](int i, auto slot) { slot.write(to, weight * scaled[i]); });
      columns.write_part(team, part + j, along);
    }
    Pack<T> along{};
    tile.each([&](int i, auto slot) {
      const Pack<T> size = slot.read(length);
      slot.write(grad_length + k * width, select(size == 0, Pack<T>{}, sum[i] * exponent / size));
      along += sum[i] * log_length[i];
    });
    columns.write_part(team, part + rows, along);
  }
};

}  // namespace fdefast
