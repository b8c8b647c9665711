// The operands of the matrix loops, which each back end tunes for itself in its linear_algebra.h.
#pragma once

#include "core/config.h"

namespace fdefast {

constexpr int kPanel = 8;

// A matrix in panels of kPanel rows. It can be read to the end of its last panel.
template <class T>
struct Panels {
  const T* data;
  int panel_stride, column_stride;

  FDE_INLINE const T* row(int i) const { return data + i / kPanel * panel_stride + i % kPanel; }
};

// y = A x + bias for one vector, with zeros in the padding of A and of the bias.
template <class T>
struct MatrixVector {
  T* y;
  const T *matrix, *x, *bias;
  int rows, columns;
  int stride;     // from row to row; with lanes = 0, from column to column
  int lanes;      // that share a row's sum
  bool backward;  // a hint to start from the end, which the last product left in the cache
};

}  // namespace fdefast
