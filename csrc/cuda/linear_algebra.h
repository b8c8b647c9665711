// The GPU's inner loops, for operands that a block keeps in shared memory where they fit.
#pragma once

#include "core/matrix.h"
#include "team.h"

namespace fdefast {

// Calls emit(i, j, value) for every entry of A B. Neighbouring threads take neighbouring columns.
template <class T, class Emit>
FDE_DEVICE void multiply(const Team& team, Panels<T> a, const T* b, int b_stride, int rows,
                         int columns, int depth, Emit emit) {
  constexpr int kRows = kPanel / 2;
  struct alignas(16) Quad {  // one load
    T values[kRows];
  };
  team.each<T>(ceil_div(rows, kRows) * columns, [&](int index) {
    const int row = unsigned(index) / columns * kRows, column = unsigned(index) % columns;
    const T *left = a.row(row), *right = b + column;
    T sums[kRows] = {};
    FDE_UNROLL_BY(8)
    for (int k = 0; k < depth; ++k) {
      const Quad quad = *reinterpret_cast<const Quad*>(left + k * a.column_stride);
      const T factor = right[k * b_stride];
      FDE_UNROLL
      for (int i = 0; i < kRows; ++i) sums[i] += quad.values[i] * factor;
    }
    FDE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      if (row + i < rows) emit(row + i, column, sums[i]);
    }
  });
}

template <class T>
FDE_DEVICE void multiply(const Team& team, const MatrixVector<T>& p) {
  const int shift = log2_of(p.lanes), part = team.rank & (p.lanes - 1);
  // Whole warps go round, since they sum together.
  team.each<T>(round_up(p.rows << shift, kWarp), [&](int index) {
    const int row = index >> shift;
    const T* weights = p.matrix + lesser(row, p.rows - 1) * p.stride;
    T sum = 0;
    FDE_UNROLL_BY(8)
    for (int k = part; k < p.columns; k += p.lanes) sum += weights[k] * p.x[k];
    sum = team.sum_over(p.lanes, sum);
    if (part == 0 && row < p.rows) p.y[row] = sum + p.bias[row];
  });
}

// to[j][i] = from[i][j]. Neighbouring threads walk along the side with the longer stride, which
// is the one in global memory.
template <class T>
FDE_DEVICE void transpose(const Team& team, T* to, int64_t to_stride, const T* from,
                          int64_t from_stride, int rows, int columns) {
  const bool along_target = to_stride > from_stride;
  const unsigned run = along_target ? rows : columns;
  team.each<T>(rows * columns, [&](int index) {
    const int slow = unsigned(index) / run, fast = index - slow * run;
    const int i = along_target ? fast : slow, j = along_target ? slow : fast;
    to[j * to_stride + i] = from[i * from_stride + j];
  });
}

}  // namespace fdefast
