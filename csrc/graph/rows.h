// The other ways in which a phase reads rows: one for each edge, or all of them at once.
#pragma once

#include <algorithm>
#include <limits>

#include "graph/sparse.h"

namespace fdefast {

// Row k of the result is x[sources[k]].
template <class T>
void pick_rows(T* to, const T* x, const int32_t* sources, int count, int64_t width) {
  if (width == 1) {
    for (int k = 0; k < count; ++k) to[k] = x[sources[k]];
    return;
  }
  for (int k = 0; k < count; ++k, to += width) {
    const T* from = x + sources[k] * width;
    for (int i = 0; i < width; i += kLanes<T>) store(to + i, load(from + i, width - i), width - i);
  }
}

// For each edge and head, the dot product of a[target] and b[source] over the head's features.
template <class T>
struct EdgeDots {
  const int32_t *targets, *sources;
  const T *a, *b;
  int64_t heads, run;

  FDE_OUTLINE void rows(T* to, int64_t first, int count) const {
    const EdgeDots p = *this;  // which the stores below cannot then change
    const int64_t whole = p.run / kLanes<T> * kLanes<T>;
    int64_t edge = first, head = 0;
    for (int64_t left = count * p.heads; left > 0; left -= kLanes<T>, to += kLanes<T>) {
      Pack<T> dots[kLanes<T>];
      for (int k = 0; k < kLanes<T>; ++k) {
        Pack<T> dot{};
        if (k < left) {
          const T* u = p.a + (p.targets[edge] * p.heads + head) * p.run;
          const T* v = p.b + (p.sources[edge] * p.heads + head) * p.run;
          for (int64_t i = 0; i < whole; i += kLanes<T>) dot += load(u + i) * load(v + i);
          if (const int64_t rest = p.run - whole)
            dot += load(u + whole, rest) * load(v + whole, rest);
          if (++head == p.heads) head = 0, ++edge;
        }
        dots[k] = dot;
      }
      store(to, sums_of_lanes(dots), left);
    }
  }
};

// The sum or the maximum of all rows. `totals` is room for one row.
template <bool IsLargest, class T>
FDE_OUTLINE void reduce_rows(T* to, double* totals, const T* x, int64_t rows, int64_t width) {
  constexpr int64_t kBlock = 64 * kLanes<T>;  // rows that are summed in T, before going to double
  constexpr T kNothing = IsLargest ? -std::numeric_limits<T>::infinity() : 0;
  auto joined = [](auto a, auto b) {
    if constexpr (IsLargest) {
      return larger(a, b);
    } else {
      return a + b;
    }
  };
  std::fill_n(totals, width, kNothing);
  // A pack's lanes meet the same features again after kLanes rows.
  const int64_t period = width * kLanes<T>, whole = rows / kLanes<T> * period;
  for (int64_t begin = 0; begin < whole; begin += kBlock * width) {
    const int64_t end = lesser(begin + kBlock * width, whole);
    for (int64_t start = begin, feature = 0; start < begin + period; start += kLanes<T>) {
      Pack<T> part = splat(kNothing);
      for (int64_t i = start; i < end; i += period) part = joined(part, load(x + i));
      for (int k = 0; k < kLanes<T>; ++k, feature = feature + 1 == width ? 0 : feature + 1) {
        totals[feature] = joined(totals[feature], double(part[k]));
      }
    }
  }
  for (const T* row = x + whole; row < x + rows * width; row += width) {
    for (int64_t i = 0; i < width; ++i) totals[i] = joined(totals[i], double(row[i]));
  }
  std::copy_n(totals, width, to);
}

}  // namespace fdefast
