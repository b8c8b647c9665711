// The history on uneven panels, at a cost per panel that does not grow, and its adjoint.
//
// Only the modes that last until a panel's first node are kept. A shorter panel needs faster ones,
// and those remember nothing but the panel before, so they are made when they are first needed.
#pragma once

#include "collocation/scheme.h"

namespace fdefast::collocation {

class Modes {
 public:
  // `order_of` has each column's place in the scheme's orders.
  Modes(Scheme& scheme, const std::vector<int>& order_of)
      : scheme_(scheme),
        order_of_(order_of),
        columns_(order_of.size()),
        stride_(round_up(columns_, kWide)),
        pitch_(round_up(columns_ * kWide, 16) + 8) {}

  // The history at the nodes of the scheme's panel, or its slope in the kernel's order.
  void read(double* out, bool slope = false) {
    if (const int first = packs_; first < scheme_.packs) {
      keep(scheme_.packs);
      if (last_h_ > 0) recall(first);
    }
    const Scheme::Reading reading = scheme_.reading(slope);
    contract(scheme_.packs, reading.decay, &reading, out);
  }

  // Moves past the scheme's panel.
  void write(const double* density) {
    keep(scheme_.packs);
    const Scheme::Writing writing = scheme_.writing(packs_);
    spread(0, writing.moments, writing.loss, nullptr, density);
    last_density_.assign(density, density + scheme_.s * stride_);
    last_h_ = scheme_.h;
  }

  // The size of the slow modes' terms, which cancel above order 1.
  double slow_terms(size_t column) {
    const Scheme::Reading reading = scheme_.reading(false);
    Wide sum{};
    for (int pack = 0; pack < Scheme::kSlow / kWide; ++pack) {
      sum += math::abs(load(mode(pack, column)) * coefficient(reading, pack, column));
    }
    return sum_lanes(sum);
  }

  // Backward in time: the gradient of this panel's density, from all later panels.
  void write_adjoint(double* density_gradient) {
    contract(packs_, scheme_.writing(packs_).moments, nullptr, density_gradient);
  }

  void read_adjoint(const double* history_gradient) {
    keep(scheme_.packs);
    const Scheme::Reading reading = scheme_.reading(false);
    spread(0, reading.decay, scheme_.writing(packs_).loss, &reading, history_gradient);
  }

 private:
  void keep(int packs) { grow(modes_, size_t(packs_ = packs) * pitch_, scheme_.progress); }
  double* mode(int pack, size_t column) { return &modes_[pack * pitch_ + column * kWide]; }

  Wide coefficient(const Scheme::Reading& reading, int pack, size_t column) const {
    return load(reading.coefficients + pack * reading.pack_stride + order_of_[column] * kWide);
  }

  void recall(int first) {
    Vector moments(size_t(packs_) * scheme_.s * kWide), loss(packs_ * kWide);
    for (int pack = first; pack < packs_; ++pack) {
      scheme_.moments(last_h_, pack, &moments[pack * scheme_.s * kWide]);
    }
    spread(first, moments.data(), loss.data(), nullptr, last_density_.data());
  }

  // out[i] = the sum over modes of table[i] mode, times the coefficients where they are given.
  FDE_OUTLINE void contract(int packs, const double* table, const Scheme::Reading* reading,
                            double* out) {
    with_stages(scheme_.s, [&](auto stages) {
      constexpr int kStages = stages;
      auto sum_over_packs = [&](size_t c, Wide* sums) {
        for (int pack = 0; pack < packs; ++pack) {
          Wide value = load(mode(pack, c));
          if (reading) value *= coefficient(*reading, pack, c);
          const double* rows = table + pack * kStages * kWide;
          FDE_UNROLL
          for (int i = 0; i < kStages; ++i) sums[i] += load(rows + i * kWide) * value;
        }
      };
      size_t c = 0;
      // Summing the lanes of a pack of columns together takes a third of the shuffles.
      for (; c + kWide <= columns_; c += kWide) {
        scheme_.progress.poll_at(c);
        Wide squares[kStages][kWide];
        for (int lane = 0; lane < kWide; ++lane) {
          Wide sums[kStages] = {};
          sum_over_packs(c + lane, sums);
          FDE_UNROLL
          for (int i = 0; i < kStages; ++i) squares[i][lane] = sums[i];
        }
        for (int i = 0; i < kStages; ++i) store(out + i * stride_ + c, sums_of_lanes(squares[i]));
      }
      for (; c < columns_; ++c) {
        Wide sums[kStages] = {};
        sum_over_packs(c, sums);
        FDE_UNROLL
        for (int i = 0; i < kStages; ++i) out[i * stride_ + c] = sum_lanes(sums[i]);
      }
    });
  }

  // mode += loss mode + the sum over j of table[j] x[j], likewise, from pack `first` on.
  FDE_OUTLINE void spread(int first, const double* table, const double* loss,
                          const Scheme::Reading* reading, const double* x) {
    with_stages(scheme_.s, [&](auto stages) {
      constexpr int kStages = stages;
      for (size_t c = 0; c < columns_; ++c) {
        scheme_.progress.poll_at(c);
        Wide in[kStages];
        for (int j = 0; j < kStages; ++j) in[j] = splat(x[j * stride_ + c]);
        for (int pack = first; pack < packs_; ++pack) {
          const double* rows = table + pack * kStages * kWide;
          Wide sum{};
          FDE_UNROLL
          for (int j = 0; j < kStages; ++j) sum += load(rows + j * kWide) * in[j];
          if (reading) sum *= coefficient(*reading, pack, c);
          const Wide old = load(mode(pack, c));
          store(mode(pack, c), old + (old * load(loss + pack * kWide) + sum));
        }
      }
    });
  }

  Scheme& scheme_;
  const std::vector<int>& order_of_;
  const size_t columns_, stride_;
  const size_t pitch_;  // an odd number of cache lines, so that packs fall into different sets
  int packs_ = 0;
  Vector modes_;  // [pack][column][kWide]
  Vector last_density_;
  double last_h_ = 0;
};

}  // namespace fdefast::collocation
