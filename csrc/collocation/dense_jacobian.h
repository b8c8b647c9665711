// The whole Jacobian of a narrow f at each node, and the factors of Newton's matrix I - J W.
#pragma once

#include "collocation/differences.h"

namespace fdefast::collocation {

// Fills and factors I - J W for one row, with unknown (component, node) at component * s + node.
// slope(node, i, j) is df_i / dy_j, up to `bandwidth` apart; weight(node, other, j) is W for y_j.
template <class Slope, class Weight>
void factor_newton_matrix(Band& band, int s, int width, int bandwidth, Slope slope, Weight weight) {
  band.reset(s * width, s * (bandwidth + 1) - 1);
  for (int i = 0; i < width; ++i) {
    for (int node = 0; node < s; ++node) {
      double* row = band.row(i * s + node);
      for (int j = greater(0, i - bandwidth); j <= lesser(width - 1, i + bandwidth); ++j) {
        const double factor = slope(node, i, j);
        for (int other = 0; other < s; ++other)
          row[j * s + other] = -factor * weight(node, other, j);
      }
      row[i * s + node] += 1;
    }
  }
  band.factor();
}

// All rows are probed together. Whatever couples them lands in the wrong place, so where they may
// mix, the result is good for preconditioning only.
class DenseJacobian {
 public:
  static constexpr int kWidest = 65;

  DenseJacobian(const Iterate& iterate, Differences& differences)
      : iterate_(iterate),
        differences_(differences),
        columns_(iterate.columns),
        s_(iterate.s),
        n_(iterate.n) {}

  bool is_exact() const { return columns_.rows == 1 || !iterate_.settings.rows_may_mix; }

  // Returns whether the result is of use, and its factors fit in memory.
  bool probe(const Equations& e) {
    const size_t size = s_ * n_;
    responses_.resize(columns_.width * size);
    steps_ = differences_.steps;
    Vector shift(size);
    for (int j = 0; j < columns_.width; ++j) {
      std::fill(shift.begin(), shift.end(), 0);
      for (int node = 0; node < s_; ++node) {
        for (int c = j; c < columns_.count(); c += columns_.width) shift[node * n_ + c] = steps_[c];
      }
      differences_.product(e, shift.data(), &responses_[j * size]);
    }
    bandwidth_ = 0, nonzeros_ = 0;
    each_entry([&](int node, int first, int i, int j) {
      if (slope(node, first, i, j) != 0)
        bandwidth_ = greater(bandwidth_, std::abs(i - j)), ++nonzeros_;
    });
    if (is_exact()) return true;

    shift = differences_.random_shift();
    Vector response(size), explained(size);
    differences_.product(e, shift.data(), response.data());
    each_entry([&](int node, int first, int i, int j) {
      explained[node * n_ + first + i] += slope(node, first, i, j) * shift[node * n_ + first + j];
    });
    const int64_t numbers = Band::numbers(s_ * columns_.width, s_ * (bandwidth_ + 1));
    return differences_.is_mostly_explained(response, explained) &&
           numbers * columns_.rows < kMostFactorEntries;
  }

  // Whether the band is wide and mostly empty, as that of a small ring or plate is.
  bool is_wasteful() const {
    return s_ * (bandwidth_ + 1) > 2 * kSmallSystem && 3 * nonzeros_ < responses_.size();
  }

  void factor() {
    const StageMatrix& weights = iterate_.scheme.weights;
    const bool transposed = iterate_.settings.adjoint;
    factors_.resize(columns_.rows);
    for (int row = 0; row < columns_.rows; ++row) {
      if (s_ * columns_.width > kSmallSystem) iterate_.progress.poll();
      const int first = row * columns_.width;
      factor_newton_matrix(
          factors_[row], s_, columns_.width, bandwidth_,
          [&](int node, int i, int j) { return slope(node, first, i, j); },
          [&](int node, int other, int j) {
            return transposed ? weights.at(other, node, first + j)
                              : weights.at(node, other, first + j);
          });
    }
  }

  double diagonal(int column) const {
    const int i = column % columns_.width;
    return slope(s_ - 1, column - i, i, i);
  }

  // x = (I - J W)^-1 x, for a stage array.
  void solve(double* x) {
    const int width = columns_.width;
    line_.resize(s_ * width);
    for (const Band& band : factors_) {
      for (int i = 0; i < width; ++i) {
        for (int node = 0; node < s_; ++node) line_[i * s_ + node] = x[node * n_ + i];
      }
      band.solve(line_.data());
      for (int i = 0; i < width; ++i) {
        for (int node = 0; node < s_; ++node) x[node * n_ + i] = line_[i * s_ + node];
      }
      x += width;
    }
  }

 private:
  double slope(int node, int first, int i, int j) const {
    return responses_[(j * s_ + node) * n_ + first + i] / steps_[first + j];
  }

  template <class F>
  void each_entry(F body) const {
    const int width = columns_.width;
    for (int node = 0; node < s_; ++node) {
      for (int first = 0; first < columns_.count(); first += width) {
        for (int i = 0; i < width; ++i) {
          for (int j = 0; j < width; ++j) body(node, first, i, j);
        }
      }
    }
  }

  const Iterate& iterate_;
  Differences& differences_;
  const Columns columns_;
  const int s_;
  const size_t n_;
  int bandwidth_ = 0;
  size_t nonzeros_ = 0;
  Vector responses_;  // [component] stage arrays
  Vector steps_, line_;
  std::vector<Band> factors_;
};

}  // namespace fdefast::collocation
