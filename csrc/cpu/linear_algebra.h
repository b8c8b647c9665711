// The CPU's inner loops: register-blocked products, and transposition by shuffles.
#pragma once

#include "core/matrix.h"
#include "team.h"

namespace fdefast {

namespace detail {

template <int Rows, int Packs, class T, class Emit>
FDE_DEVICE void product_tile(Panels<T> a, const T* b, int b_stride, int first_row, int rows,
                             int first_column, int depth, Emit emit) {
  Pack<T> sums[Rows][Packs] = {};
  const T* left = a.row(first_row);
  b += first_column;
  for (int k = 0; k < depth; ++k, left += a.column_stride, b += b_stride) {
    FDE_UNROLL
    for (int i = 0; i < Rows; ++i) {
      FDE_UNROLL
      for (int j = 0; j < Packs; ++j) sums[i][j] += left[i] * load(b + j * kLanes<T>);
    }
  }
  FDE_UNROLL
  for (int i = 0; i < Rows; ++i) {
    if (first_row + i >= rows) break;
    FDE_UNROLL
    for (int j = 0; j < Packs; ++j) emit(first_row + i, first_column + j * kLanes<T>, sums[i][j]);
  }
}

template <int Packs, class T, class Emit>
FDE_DEVICE void product_strip(Panels<T> a, const T* b, int b_stride, int rows, int column,
                              int depth, Emit emit) {
  int row = 0;
  if constexpr (kPanel * Packs < kVectorRegisters) {
    for (; row + kPanel / 2 < rows; row += kPanel) {
      product_tile<kPanel, Packs>(a, b, b_stride, row, rows, column, depth, emit);
    }
  }
  for (; row < rows; row += kPanel / 2) {
    product_tile<kPanel / 2, Packs>(a, b, b_stride, row, rows, column, depth, emit);
  }
}

// Packs of y from `row` on. Several chains of additions hide their latency.
template <int Packs, class T>
FDE_OUTLINE void add_columns(const MatrixVector<T>& p, int row) {
  constexpr int kChains = Packs > 4 ? 1 : 2;
  Pack<T> sums[kChains][Packs] = {};
  FDE_UNROLL
  for (int j = 0; j < Packs; ++j) sums[0][j] = load(p.bias + row + j * kLanes<T>);
  const int64_t first = Packs > 2 && p.backward ? p.columns - 1 : 0, step = first ? -1 : 1;
  const T *column = p.matrix + row + first * p.stride, *x = p.x + first;
  auto add = [&](int chain) {
    FDE_UNROLL
    for (int j = 0; j < Packs; ++j) sums[chain][j] += *x * load(column + j * kLanes<T>);
    column += step * p.stride;
    x += step;
  };
  int left = p.columns;
  for (; left >= kChains; left -= kChains) {
    FDE_UNROLL
    for (int chain = 0; chain < kChains; ++chain) add(chain);
  }
  for (; left > 0; --left) add(0);
  T* y = p.y + row;
  FDE_UNROLL
  for (int j = 0; j < Packs; ++j)
    store(y + j * kLanes<T>, kChains == 2 ? sums[0][j] + sums[kChains - 1][j] : sums[0][j]);
}

// Takes from `source`, pack `From` of a matrix with `Rows` rows, its lanes of pack `To` of the
// transpose.
template <int Rows, int Columns, int To, int From, class V, int... I>
FDE_DEVICE V merge_transposed(V into, V source, std::integer_sequence<int, I...>) {
  constexpr int kCount = sizeof...(I);
  constexpr auto origin = [](int lane) {
    const int place = To * kCount + lane;
    return place % Rows * Columns + place / Rows;
  };
  return __builtin_shufflevector(into, source,
                                 (origin(I) / kCount == From ? kCount + origin(I) % kCount : I)...);
}

// A matrix that fills a few packs, each `*_step` after the last.
template <int Rows, int Columns, class T, int... K>
FDE_DEVICE void transpose_packs(T* to, int64_t to_step, const T* from, int64_t from_step,
                                std::integer_sequence<int, K...>) {
  const Pack<T> packs[] = {load(from + K * from_step)...};
  auto write = [&](auto k) {
    constexpr int kTo = decltype(k)::value;
    constexpr std::make_integer_sequence<int, kLanes<T>> kAll;
    // Not packs[0]: GCC 12 miscompiles some shuffles of eight doubles with themselves, taking them
    // for shuffles within pairs.
    Pack<T> result = packs[sizeof...(K) - 1];
    ((result = merge_transposed<Rows, Columns, kTo, K>(result, packs[K], kAll)), ...);
    store(to + kTo * to_step, result);
  };
  (write(std::integral_constant<int, K>{}), ...);
}

// To or from rows of up to `Narrow` numbers that follow one another. False for other shapes.
template <int Narrow, class T>
FDE_DEVICE bool transpose_narrow(T* to, int64_t to_stride, const T* from, int64_t from_stride,
                                 int rows, int columns) {
  constexpr int kWidth = kLanes<T>;
  constexpr std::make_integer_sequence<int, Narrow> kPacks;
  if (columns == Narrow && from_stride == Narrow && rows % kWidth == 0) {
    for (int i = 0; i < rows; i += kWidth)
      transpose_packs<kWidth, Narrow>(to + i, to_stride, from + i * Narrow, kWidth, kPacks);
    return true;
  }
  if (rows == Narrow && to_stride == Narrow && columns % kWidth == 0) {
    for (int j = 0; j < columns; j += kWidth)
      transpose_packs<Narrow, kWidth>(to + j * Narrow, kWidth, from + j, from_stride, kPacks);
    return true;
  }
  if constexpr (Narrow > 1)
    return transpose_narrow<Narrow - 1>(to, to_stride, from, from_stride, rows, columns);
  return false;
}

}  // namespace detail

// Calls emit(i, j, pack) with row i of A B from column j on. Rows of B are read in whole packs.
template <class T, class Emit>
FDE_DEVICE void multiply(const Team&, Panels<T> a, const T* b, int b_stride, int rows, int columns,
                         int depth, Emit emit) {
  int column = 0;
  for (; column + kLanes<T> < columns; column += 2 * kLanes<T>) {
    detail::product_strip<2>(a, b, b_stride, rows, column, depth, emit);
  }
  if (column < columns) detail::product_strip<1>(a, b, b_stride, rows, column, depth, emit);
}

// Writes y in whole packs.
template <class T>
FDE_DEVICE void multiply(const Team&, const MatrixVector<T>& p) {
  constexpr int kWidth = kLanes<T>;
  if (p.lanes == 0) {
    if (p.rows <= kWidth) return detail::add_columns<1>(p, 0);
    int row = 0;
    for (; row + 7 * kWidth < p.rows; row += 8 * kWidth) detail::add_columns<8>(p, row);
    for (; row + 3 * kWidth < p.rows; row += 4 * kWidth) detail::add_columns<4>(p, row);
    for (; row + kWidth < p.rows; row += 2 * kWidth) detail::add_columns<2>(p, row);
    if (row < p.rows) detail::add_columns<1>(p, row);
    return;
  }
  // Few rows, which fit one pack: a dot product for each.
  const Pack<T> position = make_pack<T>([](int i) { return i; });
  Pack<T> y = load(p.bias);
  for (int row = 0; row < p.rows; ++row) {
    const T* weights = p.matrix + row * p.stride;
    Pack<T> sum{};
    int k = 0;
    for (; k + kWidth <= p.columns; k += kWidth) sum += load(weights + k) * load(p.x + k);
    if (k < p.columns) sum += load(weights + k) * first_lanes(load(p.x + k), p.columns - k);
    y = select(position == T(row), y + sum_lanes(sum), y);
  }
  store(p.y, y);
}

// to[j][i] = from[i][j]
template <class T>
FDE_OUTLINE void transpose(const Team&, T* to, int64_t to_stride, const T* from,
                           int64_t from_stride, int rows, int columns) {
  constexpr int kWidth = kLanes<T>;
  if (detail::transpose_narrow<6>(to, to_stride, from, from_stride, rows, columns)) return;
  for (int row = 0; row < rows; row += kWidth) {
    for (int column = 0; column < columns; column += kWidth) {
      const int height = lesser(kWidth, rows - row), width = lesser(kWidth, columns - column);
      const T* source = from + row * from_stride + column;
      T* target = to + column * to_stride + row;
      Pack<T> square[kWidth];
      if (height == kWidth && width == kWidth) {
        FDE_UNROLL
        for (int i = 0; i < kWidth; ++i) square[i] = load(source + i * from_stride);
        transpose_square(square);
        FDE_UNROLL
        for (int j = 0; j < kWidth; ++j) store(target + j * to_stride, square[j]);
      } else if (kVectorBytes == 64 && height * width > 2 * kWidth) {  // masks are cheap there
        FDE_UNROLL
        for (int i = 0; i < kWidth; ++i)
          square[i] = i < height ? load(source + i * from_stride, width) : Pack<T>{};
        transpose_square(square);
        FDE_UNROLL
        for (int j = 0; j < kWidth; ++j) {
          if (j < width) store(target + j * to_stride, square[j], height);
        }
      } else {
        const bool is_tall = height > width;  // the longer side goes in the inner loop
        const int64_t to_step = is_tall ? 1 : to_stride, from_step = is_tall ? from_stride : 1;
        for (int line = 0; line < lesser(height, width); ++line) {
          T* to_line = target + line * (is_tall ? to_stride : 1);
          const T* from_line = source + line * (is_tall ? 1 : from_stride);
          for (int k = 0; k < greater(height, width); ++k)
            to_line[k * to_step] = from_line[k * from_step];
        }
      }
    }
  }
}

}  // namespace fdefast
