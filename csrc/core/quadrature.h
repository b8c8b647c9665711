// Applying a quadrature rule to many intervals: placing its nodes, summing the values there, and
// the backward pass of both. Arrays are [nodes][intervals], so every access is contiguous, and each
// kernel passes over the large array once.
#pragma once

#include <limits>

#include "team.h"

namespace fdefast {

// Cuts `width` columns into tasks, and gives each team member kPacks packs of a task at a time.
template <class T>
struct Columns {
  static constexpr int kPacks = 4, kThreads = 128;
  static constexpr int kMembers = Team::kOnGpu ? kThreads : 1, kGroup = Team::kOnGpu ? 32 : 1;
  static constexpr int kStride = kMembers * kLanes<T>, kTile = kPacks * kStride;
  static constexpr int kPerTask = Team::kOnGpu ? kTile : 4096;

  int64_t rows, width;

  explicit Columns(Call& call) : rows(call.integer("nodes")), width(call.integer("width")) {
    require(rows > 0 && width > 0, "nodes or width out of range");
  }
  FDE_INLINE int64_t tasks() const { return ceil_div(width, kPerTask); }
  // A sum along a row is left in this many parts, which the caller adds.
  FDE_INLINE int64_t parts() const { return tasks() * (kMembers / kGroup); }

  struct Tile {
    int64_t first, left;  // this member's first column, and the columns from there on
    int64_t part;
    bool opens_part;

    // Zero past the last column.
    FDE_DEVICE Pack<T> read(const T* row, int i) const {
      return left > i * kStride ? load(row + first + i * kStride, left - i * kStride) : Pack<T>{};
    }
    FDE_DEVICE void write(T* row, int i, Pack<T> value) const {
      if (left > i * kStride) store(row + first + i * kStride, value, left - i * kStride);
    }
    // Adds the terms of a warp, or of a vector, to its part of a sum. All members must call it.
    template <class AnyTeam>
    FDE_DEVICE void add(const AnyTeam& team, T* total, Pack<T> terms) const {
      T sum = sum_lanes(terms);
      if constexpr (AnyTeam::kOnGpu) sum = team.sum_over(kGroup, sum);
      if (team.rank % kGroup == 0) *total = opens_part ? sum : *total + sum;
    }
  };

  template <class F>
  FDE_DEVICE void each_tile(const Team& team, int64_t task, F body) const {
    const int64_t begin = task * kPerTask, end = lesser(width, begin + kPerTask);
    const int64_t part = task * (kMembers / kGroup) + team.rank / kGroup;
    for (int64_t first = begin; first < end; first += kTile) {
      body(Tile{first + team.rank, width - first - team.rank, part, first == begin});
    }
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
        placed(call.output<T>("placed", columns.rows * columns.width)) {}

  Geometry geometry(const Limits&) const { return {columns.tasks(), columns.kThreads}; }

  FDE_DEVICE void operator()(Team& team) const {
    columns.each_tile(team, team.task, [&](const auto tile) {
      Pack<T> from[kPacks], by[kPacks];
      FDE_UNROLL
      for (int i = 0; i < kPacks; ++i) from[i] = tile.read(base, i), by[i] = tile.read(span, i);
      for (int64_t j = 0; j < columns.rows; ++j) {
        const T fraction = fractions[j];
        T* row = placed + j * columns.width;
        FDE_UNROLL
        for (int i = 0; i < kPacks; ++i) tile.write(row, i, from[i] + fraction * by[i]);
      }
    });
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

  Geometry geometry(const Limits&) const { return {columns.tasks(), columns.kThreads}; }

  FDE_DEVICE void operator()(Team& team) const {
    columns.each_tile(team, team.task, [&](const auto tile) {
      Pack<T> by[kPacks], sum[kPacks] = {}, moment[kPacks] = {};
      FDE_UNROLL
      for (int i = 0; i < kPacks; ++i) by[i] = tile.read(span, i);
      for (int64_t j = 0; j < columns.rows; ++j) {
        const T fraction = fractions[j];
        Pack<T> along{};
        FDE_UNROLL
        for (int i = 0; i < kPacks; ++i) {
          const Pack<T> g = tile.read(grad + j * columns.width, i);
          sum[i] += g;
          moment[i] += fraction * g;
          // An input that does not move may have an infinite gradient.
          along += select(by[i] == 0, Pack<T>{}, by[i] * g);
        }
        tile.add(team, parts + tile.part * columns.rows + j, along);
      }
      FDE_UNROLL
      for (int i = 0; i < kPacks; ++i) {
        tile.write(grad_base, i, sum[i]);
        tile.write(grad_span, i, moment[i]);
      }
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

  Geometry geometry(const Limits&) const { return {orders * columns.tasks(), columns.kThreads}; }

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
    const int64_t k = team.task / columns.tasks();
    columns.each_tile(team, team.task % columns.tasks(), [&](const auto tile) {
      Pack<T> sum[Base::kPacks] = {}, log_length;
      for (int64_t j = k * columns.rows; j < (k + 1) * columns.rows; ++j) {
        FDE_UNROLL
        for (int i = 0; i < Base::kPacks; ++i) {
          sum[i] += weights[j] * tile.read(values + j * columns.width, i);
        }
      }
      FDE_UNROLL
      for (int i = 0; i < Base::kPacks; ++i) {
        const Pack<T> factor = Base::factor(tile.read(length, i), power[k],
                                            power[k] < 0 ? T(kInfinity) : 0, log_length);
        tile.write(total + k * columns.width, i,
                   select((factor == 0) | (sum[i] == 0), Pack<T>{}, factor * sum[i]));
      }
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
        grad_values(call.output<T>("grad_values", orders * columns.rows * columns.width)),
        grad_length(call.output<T>("grad_length", orders * columns.width)),
        parts(call.output<T>("parts", columns.parts() * orders * (columns.rows + 1))) {}

  FDE_DEVICE void operator()(Team& team) const {
    const int64_t k = team.task / columns.tasks(), rows = columns.rows, width = columns.width;
    columns.each_tile(team, team.task % columns.tasks(), [&](const auto tile) {
      T* part = parts + (tile.part * orders + k) * (rows + 1);
      Pack<T> scaled[Base::kPacks], log_length[Base::kPacks], sum[Base::kPacks] = {};
      FDE_UNROLL
      for (int i = 0; i < Base::kPacks; ++i) {
        scaled[i] = tile.read(grad + k * width, i) *
                    Base::factor(tile.read(length, i), power[k], 0, log_length[i]);
      }
      for (int64_t j = 0; j < rows; ++j) {
        const int64_t row = (k * rows + j) * width;
        const T weight = weights[k * rows + j];
        Pack<T> value[Base::kPacks], along{};
        FDE_UNROLL
        for (int i = 0; i < Base::kPacks; ++i) value[i] = tile.read(values + row, i);
        FDE_UNROLL
        for (int i = 0; i < Base::kPacks; ++i) {
          const Pack<T> term = select(scaled[i] == 0, Pack<T>{}, scaled[i] * value[i]);
          sum[i] += weight * term;
          along += term;
          tile.write(grad_values + row, i, weight * scaled[i]);
        }
        tile.add(team, part + j, along);
      }
      Pack<T> along{};
      FDE_UNROLL
      for (int i = 0; i < Base::kPacks; ++i) {
        const Pack<T> size = tile.read(length, i);
        tile.write(grad_length + k * width, i,
                   select(size == 0, Pack<T>{}, sum[i] * power[k] / size));
        along += sum[i] * log_length[i];
      }
      tile.add(team, part + rows, along);
    });
  }
};

}  // namespace fdefast
