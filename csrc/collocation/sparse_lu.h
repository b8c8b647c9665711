// Multifrontal LU of a sparse matrix, for a pack of right-hand sides at once.
//
// It does not pivot, since it only preconditions. I - gamma J needs no pivoting where J dissipates.
#pragma once

#include "collocation/dissection.h"

namespace fdefast::collocation {

class SparseLu {
 public:
  Indices place;       // of each unknown in the vectors that `solve` takes
  size_t entries = 0;  // of the factors, and so the cost of a solve in multiplications of packs
  double work = 0;     // of a factorisation, in the same unit

  SparseLu(const Pattern& pattern, const Progress& progress)
      : place(pattern.size()), pattern_(pattern), progress_(progress) {
    Dissection dissection(pattern, progress);
    order_ = std::move(dissection.order);
    for (int k = 0; k < pattern.size(); ++k) place[order_[k]] = k;
    Indices waiting, seen_by(pattern.size(), -1);
    for (const Dissection::Node& node : dissection.nodes) {
      const int index = fronts_.size();
      progress.poll_at(index);
      Front front{node, 0, borders_.size(), half_};
      auto add = [&](int k) {
        if (k >= node.first + node.size && std::exchange(seen_by[k], index) != index)
          borders_.push_back(k);
      };
      for (int k = node.first; k < node.first + node.size; ++k)
        pattern.each_in_row(order_[k], [&](int, int j) { add(place[j]); });
      for (int child = 0; child < node.children; ++child, waiting.pop_back()) {
        const Front& own = fronts_[waiting.back()];
        for (int k = 0; k < own.border; ++k) add(borders_[own.border_start + k]);
      }
      std::sort(borders_.begin() + front.border_start, borders_.end());
      front.border = borders_.size() - front.border_start;
      const double p = node.size, b = front.border;
      entries += p * (p + 2 * b), half_ += p * (p + b);
      work += (p * (p * p / 3 + p * b + b * b)) / kWide + (p + b) * (p + b);
      fronts_.push_back(front), waiting.push_back(index);
    }
  }

  // `matrix` has a number for each entry of the pattern.
  void factor(const Vector& matrix) {
    grow(factors_, 2 * half_ + 2 * kAhead, progress_);
    Indices local(place.size()), waiting;
    Vector dense, updates;  // the latter is a stack of the waiting fronts' Schur complements
    for (const Front& front : fronts_) {
      const int index = &front - fronts_.data(), p = front.size, b = front.border, m = p + b;
      progress_.poll_at(index);
      const size_t pitch = m + kWide - 1;  // a row ends in a spare pack
      const int* border = borders_.data() + front.border_start;
      dense.assign(m * pitch, 0);
      for (int k = 0; k < m; ++k) local[k < p ? front.first + k : border[k - p]] = k;
      for (int k = 0; k < p; ++k) {
        pattern_.each_in_row(order_[front.first + k], [&](int entry, int j) {
          if (place[j] < front.first + k) return;
          dense[k * pitch + local[place[j]]] = matrix[entry];
          dense[local[place[j]] * pitch + k] = matrix[pattern_.mirror[entry]];
        });
      }
      for (int child = 0; child < front.children; ++child, waiting.pop_back()) {
        const Front& own = fronts_[waiting.back()];
        const int* places = borders_.data() + own.border_start;
        const size_t start = updates.size() - size_t(own.border) * own.border;
        const double* update = updates.data() + start;
        for (int i = 0; i < own.border; ++i) {
          double* row = &dense[local[places[i]] * pitch];
          for (int j = 0; j < own.border; ++j) row[local[places[j]]] += *update++;
        }
        updates.resize(start);
      }
      eliminate(dense.data(), pitch, p, m);
      double *lower = &factors_[front.start], *upper = &factors_[upper_start(front)];
      for (int i = 0; i < m; ++i) {
        const double* row = &dense[i * pitch];
        lower = std::copy_n(row, p, lower);
        if (i >= p) {
          updates.insert(updates.end(), row + p, row + m);
          continue;
        }
        std::copy_n(row + p, b, upper + size_t(i) * b);
        std::copy_n(row, p, upper + size_t(p) * b + size_t(p - 1 - i) * p);
      }
      waiting.push_back(index);
    }
  }

  // In place.
  FDE_OUTLINE void solve(Packed* x) const {
    for (const Front& front : fronts_) {
      const int p = front.size, *border = borders_.data() + front.border_start;
      const double* row = &factors_[front.start];
      Packed* own = x + front.first;
      fetch_ahead(row, front);
      auto pivot = [&](int k) { return own[k].value; };
      for (int i = 1; i < p; ++i) own[i].value -= dot(row + size_t(i) * p, i, pivot);
      each_dot(row + size_t(p) * p, front.border, p, pivot,
               [&](int i, Wide sum) { x[border[i]].value -= sum; });
    }
    for (auto front = fronts_.rbegin(); front != fronts_.rend(); ++front) {
      const int p = front->size, b = front->border, *border = borders_.data() + front->border_start;
      const double* upper = &factors_[upper_start(*front)];
      fetch_ahead(upper, *front);
      Packed* own = x + front->first;
      each_dot(
          upper, p, b, [&](int k) { return x[border[k]].value; },
          [&](int i, Wide sum) { own[i].value -= sum; });
      for (int i = p - 1; i >= 0; --i) {
        const double* row = upper + size_t(p) * b + size_t(p - 1 - i) * p;
        const Wide known = dot(row + i + 1, p - 1 - i, [&](int k) { return own[i + 1 + k].value; });
        own[i].value = (own[i].value - known) * row[i];
      }
    }
  }

 private:
  static constexpr int kPanel = 8;       // pivots that update a row together
  static constexpr size_t kAhead = 512;  // numbers

  // The dense matrix of a node's unknowns and of its border: the later ones that they are coupled
  // to. Its first `size` columns are kept for the forward substitution, and its first `size` rows
  // for the backward one, each in the order in which they are read.
  struct Front : Dissection::Node {
    int border;
    size_t border_start, start;
  };

  size_t upper_start(const Front& front) const {
    return 2 * half_ - front.start - size_t(front.size) * (front.size + front.border);
  }

  // Large factors come from main memory, and small fronts are too irregular for the processor to
  // foresee their reads.
  static void fetch_ahead(const double* numbers, const Front& front) {
    const size_t count = lesser(size_t(front.size) * (front.size + front.border), kAhead);
    for (size_t k = 0; k < count; k += 8) prefetch(numbers + kAhead + k);
  }

  template <class F>
  static Wide dot(const double* row, int count, F pack) {
    Wide even{}, odd{};
    int k = 0;
    for (; k + 1 < count; k += 2) even += row[k] * pack(k), odd += row[k + 1] * pack(k + 1);
    if (k < count) even += row[k] * pack(k);
    return even + odd;
  }

  // take(i, the dot of row i), for a matrix [rows][count]. Rows go together, and share each pack.
  template <int Together = 8, class F, class G>
  static void each_dot(const double* matrix, int rows, int count, F pack, G take, int first = 0) {
    for (; first + Together <= rows; first += Together) {
      const double* row = matrix + size_t(first) * count;
      Wide sums[Together] = {};
      for (int k = 0; k < count; ++k) {
        const Wide shared = pack(k);
        FDE_UNROLL
        for (int i = 0; i < Together; ++i) sums[i] += row[size_t(i) * count + k] * shared;
      }
      FDE_UNROLL
      for (int i = 0; i < Together; ++i) take(first + i, sums[i]);
    }
    if constexpr (Together > 1) each_dot<Together / 2>(matrix, rows, count, pack, take, first);
  }

  // The first p pivots of an m x m matrix. The diagonal is left inverted.
  void eliminate(double* dense, size_t pitch, int p, int m) const {
    for (int first = 0; first < p; first += kPanel) {
      if (first) progress_.poll();
      const int end = lesser(first + kPanel, p);
      for (int i = first; i < m; ++i) {
        double* row = dense + i * pitch;
        const int pivots = lesser(i, end) - first;
        const double* tops = dense + first * pitch;
        double multipliers[kPanel];
        for (int k = 0; k < pivots; ++k) {
          const double* top = tops + k * pitch;
          multipliers[k] = row[first + k] *= top[first + k];
          for (int j = first + k + 1; j < end; ++j) row[j] -= multipliers[k] * top[j];
        }
        for (int j = end; j < m; j += kWide) {
          const Wide sum =
              dot(multipliers, pivots, [&](int k) { return load(tops + k * pitch + j); });
          store(row + j, load(row + j) - sum);
        }
        if (i < end) row[i] = row[i] == 0 ? 1 : 1 / row[i];
      }
    }
  }

  const Pattern& pattern_;
  const Progress& progress_;
  Indices order_, borders_;
  std::vector<Front> fronts_;
  Vector factors_;
  size_t half_ = 0;  // of them
};

}  // namespace fdefast::collocation
