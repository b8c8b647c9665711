// A banded Jacobian of f at each node, and the factors of Newton's matrix I - J W.
#pragma once

#include "collocation/scheme.h"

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

// Columns that are more than two bandwidths apart are probed together, as are all rows. Whatever
// couples them lands in the wrong place, so the result may be good for preconditioning only.
class BandedJacobian {
 public:
  static constexpr int kBandwidth = 32, kColours = 2 * kBandwidth + 1;

  BandedJacobian(Columns columns, int s)
      : columns_(columns),
        s_(s),
        n_(columns.stride()),
        colours_(lesser(columns.width, kColours)),
        bandwidth_(columns.width <= kColours ? columns.width - 1 : kBandwidth) {}

  // difference(shift, out) gives f(Y + shift) - f(Y), for stage arrays; `steps` is per column.
  template <class F>
  void probe(const Vector& steps, F difference) {
    const size_t size = s_ * n_;
    differences_.resize(colours_ * size);
    steps_ = steps;
    Vector shift(size);
    for (int colour = 0; colour < colours_; ++colour) {
      for (size_t k = 0; k < size; ++k) {
        const int c = k % n_;
        shift[k] = c < columns_.count() && c % columns_.width % colours_ == colour ? steps[c] : 0;
      }
      difference(shift.data(), &differences_[colour * size]);
    }
    used_bandwidth_ = 0;
    each_entry([&](int node, int first, int i, int j) {
      if (slope(node, first, i, j) != 0)
        used_bandwidth_ = greater(used_bandwidth_, std::abs(i - j));
    });
  }

  // Whether it explains most of the response to a rough disturbance, and its factors fit in memory.
  template <class F>
  bool is_useful(F difference) const {
    Vector shift(s_ * n_), miss(s_ * n_);
    uint32_t random = 1;
    for (size_t k = 0; k < shift.size(); ++k) {
      if (int(k % n_) < columns_.count()) shift[k] = steps_[k % n_] * next_random(random);
    }
    difference(shift.data(), miss.data());
    const Vector response = miss;
    each_entry([&](int node, int first, int i, int j) {
      miss[node * n_ + first + i] -= slope(node, first, i, j) * shift[node * n_ + first + j];
    });
    size_t wrong = 0;
    for (size_t k = 0; k < miss.size(); ++k)
      wrong += std::abs(miss[k]) > 0.3 * std::abs(response[k]);
    const int64_t numbers = Band::numbers(s_ * columns_.width, s_ * (used_bandwidth_ + 1));
    return wrong < 0.4 * s_ * columns_.count() && numbers * columns_.rows < (1 << 27);
  }

  void factor(const StageMatrix& weights, bool transposed) {
    factors_.resize(columns_.rows);
    for (int row = 0; row < columns_.rows; ++row) {
      const int first = row * columns_.width;
      factor_newton_matrix(
          factors_[row], s_, columns_.width, used_bandwidth_,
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
    return differences_[(j % colours_ * s_ + node) * n_ + first + i] / steps_[first + j];
  }

  template <class F>
  void each_entry(F body) const {
    const int width = columns_.width;
    for (int node = 0; node < s_; ++node) {
      for (int first = 0; first < columns_.count(); first += width) {
        for (int i = 0; i < width; ++i) {
          for (int j = greater(0, i - bandwidth_); j <= lesser(width - 1, i + bandwidth_); ++j) {
            body(node, first, i, j);
          }
        }
      }
    }
  }

  const Columns columns_;
  const int s_;
  const size_t n_;
  const int colours_, bandwidth_;
  int used_bandwidth_ = 0;
  Vector differences_;  // [colour] stage arrays
  Vector steps_, line_;
  std::vector<Band> factors_;
};

}  // namespace fdefast::collocation
