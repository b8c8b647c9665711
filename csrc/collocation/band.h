// LU with partial pivoting of a band matrix, of which a dense one is the widest.
#pragma once

#include "collocation/basics.h"

namespace fdefast::collocation {

class Band {
 public:
  // Pivoting doubles the bandwidth above the diagonal.
  static int64_t numbers(int size, int bandwidth) {
    return int64_t(size) * lesser(size, 3 * bandwidth + 1);
  }

  // A zero matrix with room for entries up to `bandwidth` from the diagonal.
  void reset(int size, int bandwidth) {
    size_ = size;
    bandwidth_ = bandwidth;
    stride_ = lesser(size, 3 * bandwidth);
    offset_ = stride_ == size ? 0 : bandwidth;
    entries_.assign(numbers(size, bandwidth) + kWide, 0);
    pivots_.resize(size);
    ends_.resize(size);
  }

  double* row(int i) { return entries_.data() + int64_t(i) * stride_ + offset_; }
  const double* row(int i) const { return entries_.data() + int64_t(i) * stride_ + offset_; }

  // The diagonal is left inverted. A singular matrix gives solutions that are not finite.
  void factor() {
    for (int k = 0, end = 0; k < size_; ++k) {
      int pivot = k;
      for (int i = k + 1; i < below(k); ++i) {
        if (std::abs(row(i)[k]) > std::abs(row(pivot)[k])) pivot = i;
      }
      pivots_[k] = pivot;
      ends_[k] = end = greater(end, below(pivot));
      double* top = row(k);
      if (pivot != k) std::swap_ranges(top + k, top + end, row(pivot) + k);
      top[k] = 1 / top[k];
      for (int i = k + 1; i < below(k); ++i) {
        double* __restrict target = row(i);
        const double factor = target[k] *= top[k];
        if (factor == 0) continue;
        for (int j = k + 1; j < end; ++j) target[j] -= factor * top[j];
      }
    }
  }

  // In place, for one right-hand side or a pack of them.
  template <class V>
  void solve(V* x) const {
    for (int k = 0; k < size_; ++k) {
      std::swap(x[k], x[pivots_[k]]);
      const V known = x[k];
      for (int i = k + 1; i < below(k); ++i) x[i] -= row(i)[k] * known;
    }
    for (int k = size_ - 1; k >= 0; --k) {
      const double* entries = row(k);
      V sum = x[k];
      for (int j = ends_[k] - 1; j > k; --j) sum -= entries[j] * x[j];
      x[k] = sum * entries[k];
    }
  }

  // The geometric mean of the magnitudes of the eigenvalues, once factored.
  double mean_eigenvalue() const {
    double product = 1;
    for (int k = 0; k < size_; ++k) product *= std::pow(std::abs(row(k)[k]), -1.0 / size_);
    return product;
  }

 private:
  int below(int k) const { return lesser(size_, k + bandwidth_ + 1); }

  int size_ = 0, bandwidth_ = 0, stride_ = 0, offset_ = 0;
  Vector entries_;
  std::vector<int> pivots_, ends_;
};

// Of a matrix [s][s], for s up to kMostStages.
inline void invert(int s, const double* matrix, double* inverse) {
  Band lu;
  lu.reset(s, s);
  for (int i = 0; i < s; ++i) std::copy_n(matrix + i * s, s, lu.row(i));
  lu.factor();
  for (int j = 0; j < s; ++j) {
    double x[kMostStages] = {};
    x[j] = 1;
    lu.solve(x);
    for (int i = 0; i < s; ++i) inverse[i * s + j] = x[i];
  }
}

}  // namespace fdefast::collocation
