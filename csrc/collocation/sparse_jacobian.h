// A sparse Jacobian of f at each node, and a preconditioner for Newton's matrix I - J W.
//
// Factors of that matrix itself would be s^2 times the size of J's, and hold for one step only. So
// W is replaced by a number gamma, the mean of its eigenvalues. With R = (I - J gamma)^-1,
//
//   (I - J W)^-1 is about R^2 + gamma W^-1 (R - R^2),
//
// which is exact both where J is zero and where it is infinite. In between, GMRES gains about a
// digit a step, whatever the grid. R is applied to all nodes at once, each in a lane of a pack.
#pragma once

#include "collocation/differences.h"
#include "collocation/sparsity.h"

namespace fdefast::collocation {

class SparseJacobian {
 public:
  SparseJacobian(Iterate& iterate, Differences& differences, Sparsity& sparsity)
      : iterate_(iterate),
        differences_(differences),
        sparsity_(sparsity),
        pattern_(sparsity.pattern),
        s_(iterate.s),
        count_(iterate.columns.count()),
        n_(iterate.n) {}

  // The other solver may have enlarged the pattern.
  bool is_outdated() const { return entries_ != pattern_.entries(); }
  bool is_exact() const { return sparsity_.is_complete; }
  const Vector& gamma() const { return gamma_; }

  // Returns whether the result is of use.
  bool probe(const Equations& e) {
    set_gamma();
    if (!sparsity_.searches) search(e);

    measure(e);
    // Entries that were zero in the search may have ceased to be.
    if (is_exact() && sparsity_.has_grown && misses(kLacking, kLacking)) {
      search(e);

      if (is_outdated()) measure(e);
    }
    if (!is_exact() && !differences_.is_mostly_explained(response_, explained_)) return false;
    // A stiff stencil cancels most digits of its terms, and float32 has too few to spare.
    if (sparsity_.can_widen) throw Failure{kNeedsDouble};
    is_new_ = true;
    return true;
  }

  // Whether an exact Jacobian holds at this iterate too, as that of a linear f does. That takes
  // one product.
  bool still_holds(const Equations& e) {
    set_gamma();
    widen_steps();
    disturb(e);
    return !misses(kUnchanged, kDifferenceError * differences_.step_share());
  }

  // Whether the latest Jacobian is too large for the fixed point on the scheme's panel.
  bool is_stiff() {
    set_gamma();
    return *std::max_element(&gamma_[0], &gamma_[0] + count_) * sparsity_.norm > kStiff;
  }

  void update_factors() {
    set_gamma();
    const int middle = s_ / 2;
    if (sparsity_.update(gamma_, is_new_, [&](int entry) { return slope(entry, middle); }))
      is_new_ = false;
  }

  double diagonal(int column) const { return diagonal_[column]; }

  // out = J x, for stage arrays.
  void product(const double* x, double* out) {
    const Indices& place = sparsity_.place();
    for (int first = 0; first < s_; first += kWide) {
      to_lanes(x, first);
      const Packed* slopes = &slopes_[size_t(first / kWide) * entries_];
      from_lanes(out, first, [&](int i) {
        Wide sum{};
        pattern_.each_in_row(
            i, [&](int entry, int j) { sum += slopes[entry].value * lanes_[place[j]].value; });
        return sum;
      });
    }
  }

  // Whether `precondition` is the inverse itself, as it is on fixed steps until J changes.
  bool inverts() const {
    return has_one_implicit_node() && !is_new_ && sparsity_.is_exact_for(gamma_);
  }

  // x = about (I - J W)^-1 x, for a stage array.
  void precondition(double* x) {
    const Scheme& scheme = iterate_.scheme;
    twice_.resize(s_ * n_);
    if (has_one_implicit_node()) return substitute(x);
    for (int first = 0; first < s_; first += kWide) {
      to_lanes(x, first);
      solve_lanes(x, first);
      solve_lanes(twice_.data(), first);
    }
    const Vector& gamma = sparsity_.gamma();
    for (size_t i = 0; i < s_ * n_; i += n_) {
      each_pack(n_, [&](size_t c) {
        store(x + i + c, load(&gamma[c]) * (load(x + i + c) - load(&twice_[i + c])));
      });
    }
    scheme.inverse.apply(x, twice_.data(), x, iterate_.settings.adjoint);
  }

  // A step must show beside the other terms of its row, as at the node of a wave it would not. A
  // power of two changes no rounding in a sum, so that a stencil's differences are exact.
  void widen_steps() {
    if (iterate_.settings.linear) return;
    Vector& steps = differences_.steps;
    const Vector own = steps;
    for (int i = 0; i < count_; ++i) {
      const double beside = terms(i, own) / (1 / gamma_[i] + 2 * std::abs(diagonal_[i]));
      const double most = differences_.step_share() * differences_.row_sizes[i];
      steps[i] = power_of_two_below(greater(own[i], lesser(beside, most)) + kTiny);
    }
  }

  // Sets Iterate::spread, for a Y that is about to take the change. Returns false if R amplifies Y
  // beyond all use, as it may where the panel is far too long for an unstable f.
  //
  // Each f is off by a rounding of its terms, which are far larger than their sum, and R spreads
  // that. Each lane takes other random errors, but for one, which takes Y itself.
  bool find_spread(const Equations& e) {
    Iterate::Spread& spread = iterate_.spread;
    const Indices& place = sparsity_.place();
    twice_.resize(s_ * n_);
    iterate_.weigh(iterate_.change.data(), e.y, twice_.data());
    Vector sizes(n_);
    each_pack(n_, [&](size_t c) { store(&sizes[c], iterate_.magnitude(twice_.data(), c)); });
    uint32_t random = 1;
    for (size_t k = errors_.size(); k < size_t(count_) * kSamples; ++k)
      errors_.push_back(iterate_.settings.eps * next_random(random));
    spread.rounding.assign(n_, 0), spread.size.resize(n_);
    const Vector& gamma = sparsity_.gamma();
    for (int first = 0; first < kSamples; first += kWide) {
      for (int i = 0; i < count_; ++i) {
        Wide& lanes = lanes_[place[i]].value;
        lanes = load(&errors_[size_t(i) * kSamples + first]) * terms(i, sizes);
        if (first == 0) lanes[0] = sizes[i] / gamma[i];
      }
      sparsity_.solve(lanes_);
      for (int i = 0; i < count_; ++i) {
        Wide effect = math::abs(lanes_[place[i]].value) * gamma[i];
        if (first == 0) spread.size[i] = effect[0], effect[0] = 0;
        spread.rounding[i] += kRoundingMargin * sum_lanes(effect) / (kSamples - 1);
      }
    }
    Largest before, after;
    each_pack(n_, [&](size_t c) { before.see(load(&sizes[c])), after.see(load(&spread.size[c])); });
    if (after.value() / kMostAmplification <= before.value() && after.value() < kInfinity)
      return true;
    spread.rounding.clear();
    return false;
  }

 private:
  static constexpr double kStiff = 0.5;  // gamma |J|
  // The search's shifts, as a share of a column's size. They need not keep f linear.
  static constexpr double kSearchShare = 1e-3, kLeastSearchSteps = 10;
  // Shares of a row of I - J gamma: by which J may have moved, and that shows an entry to be
  // lacking.
  static constexpr double kUnchanged = 0.01, kLacking = 0.1;
  static constexpr double kDifferenceError = 10;  // relative, over the steps' share
  static constexpr int kSamples = 8;              // of the rounding
  static constexpr double kRoundingMargin = 30;   // its largest effect anywhere, over its mean
  static constexpr double kMostAmplification = 1e6;

  Packed& pack_of(int entry, int node) { return slopes_[size_t(node / kWide) * entries_ + entry]; }
  double slope(int entry, int node) { return pack_of(entry, node).value[node % kWide]; }

  // The trapezoid rule's first node is explicit.
  bool has_one_implicit_node() const {
    return s_ - iterate_.scheme.method.nodes.starts_at_zero() == 1;
  }

  // Then W is a number, or triangular, and R solves for the last node.
  void substitute(double* x) {
    auto couple = [&](int from, int to) {
      std::fill(twice_.begin(), twice_.end(), 0);
      std::copy_n(x + from * n_, n_, &twice_[from * n_]);
      iterate_.weigh(twice_.data(), nullptr, twice_.data());
      product(twice_.data(), twice_.data());
      for (size_t i = to * n_; i < (to + 1) * n_; ++i) x[i] += twice_[i];
    };
    if (s_ > 1 && !iterate_.settings.adjoint) couple(0, 1);
    to_lanes(x, 0);
    solve_lanes(twice_.data(), 0);
    std::copy_n(&twice_[(s_ - 1) * n_], n_, x + (s_ - 1) * n_);
    if (s_ > 1 && iterate_.settings.adjoint) couple(1, 0);
  }

  // The sum of |J| times the sizes, along a row.
  double terms(int i, const Vector& sizes) const {
    double sum = 0;
    pattern_.each_in_row(i, [&](int entry, int j) { sum += magnitudes_[entry] * sizes[j]; });
    return sum;
  }

  void set_gamma() {
    const Scheme& scheme = iterate_.scheme;
    if (std::exchange(version_, scheme.version) == scheme.version) return;
    const int skipped = scheme.method.nodes.starts_at_zero(), size = s_ - skipped;
    Vector of_order(scheme.orders.size());
    Band lu;
    gamma_.resize(n_, 1);
    for (int c = 0; c < count_; ++c) {
      double& own = of_order[scheme.order_of[c]];
      if (own == 0) {
        lu.reset(size, size);
        for (int k = 0; k < size * size; ++k)
          lu.row(k / size)[k % size] = scheme.weights.at(k / size + skipped, k % size + skipped, c);
        lu.factor();
        own = lu.mean_eigenvalue();
      }
      gamma_[c] = own;
    }
  }

  // It looks beside the iterate, whose zeros would hide the entries of products. All shifts lead
  // away from zero, where f's domain may end.
  void search(const Equations& e) {
    const double factor = greater(kSearchShare / differences_.step_share(), kLeastSearchSteps);
    Vector shifts(n_), point = iterate_.point, value(point.size());
    uint32_t random = 1;
    for (int c = 0; c < count_; ++c) {
      shifts[c] = (point[(s_ - 1) * n_ + c] < 0 ? -factor : factor) * differences_.steps[c];
      const double move = shifts[c] * (2 + next_random(random));
      for (int node = 0; node < s_; ++node) point[node * n_ + c] += move;
    }
    iterate_.evaluate(e, point.data(), value.data());
    sparsity_.search({iterate_.columns, s_, shifts,
                      [&](const double* shift, double* out) {
                        differences_.between(e, point, value, shift, 1, out);
                        differences_.drop_infinite(out);
                      },
                      iterate_.progress});
  }

  static double power_of_two_below(double x) {
    uint64_t bits;
    std::memcpy(&bits, &x, sizeof(x));
    bits &= ~uint64_t(0) << 52;
    std::memcpy(&x, &bits, sizeof(x));
    return x;
  }

  void measure(const Equations& e) {
    if (is_outdated() && !iterate_.settings.linear) fill(e);  // only to size the steps
    widen_steps();
    fill(e);
    disturb(e);
  }

  void fill(const Equations& e) {
    const Vector& steps = differences_.steps;
    entries_ = pattern_.entries();
    grow(slopes_, size_t(ceil_div(s_, kWide)) * entries_, iterate_.progress);
    magnitudes_.resize(entries_), diagonal_.resize(count_), lanes_.resize(count_);
    Vector shift(s_ * n_), response(s_ * n_);
    for (const Indices& colour : sparsity_.colours) {
      for (int node = 0; node < s_; ++node) {
        for (int j : colour) shift[node * n_ + j] = steps[j];
      }
      differences_.product(e, shift.data(), response.data());
      std::fill(shift.begin(), shift.end(), 0);
      for (int j : colour) {
        const double reciprocal = 1 / steps[j];
        pattern_.each_in_row(j, [&](int mirrored, int i) {
          const int entry = pattern_.mirror[mirrored];
          for (int node = 0; node < s_; ++node)
            pack_of(entry, node).value[node % kWide] = response[node * n_ + i] * reciprocal;
          magnitudes_[entry] = std::abs(slope(entry, s_ - 1));
          if (i == j) diagonal_[i] = slope(entry, s_ - 1);
        });
      }
    }
    sparsity_.norm = 0;
    for (int i = 0; i < count_; ++i)
      sparsity_.norm = greater(sparsity_.norm, terms(i, steps) / steps[i]);
  }

  // The response of f to a rough disturbance, and what the entries make of it.
  void disturb(const Equations& e) {
    const Vector& shift = differences_.random_shift();
    response_.resize(shift.size()), explained_.resize(shift.size());
    differences_.product(e, shift.data(), response_.data());
    product(shift.data(), explained_.data());
  }

  // Whether they differ in some row by more than these shares of I / gamma and of J.
  bool misses(double of_identity, double of_slopes) const {
    const Vector& steps = differences_.steps;
    for (int i = 0; i < count_; ++i) {
      const double allowed = of_identity * steps[i] / gamma_[i] + of_slopes * terms(i, steps);
      for (size_t k = i; k < response_.size(); k += n_) {
        if (std::abs(response_[k] - explained_[k]) > allowed) return true;
      }
    }
    return false;
  }

  // From a stage array, a pack of nodes from `first` on, in the order of the factors.
  void to_lanes(const double* x, int first) {
    const Indices& place = sparsity_.place();
    each_pack(n_, [&](size_t c) {
      Wide square[kWide];
      for (int k = 0; k < kWide; ++k)
        square[k] = first + k < s_ ? load(x + (first + k) * n_ + c) : Wide{};
      transpose_square(square);
      for (int k = 0; k < kWide; ++k) {
        if (int(c) + k < count_) lanes_[place[c + k]].value = square[k];
      }
    });
  }

  // The way back, with pack(column) in place of the lanes.
  template <class F>
  void from_lanes(double* x, int first, F pack) const {
    each_pack(n_, [&](size_t c) {
      Wide square[kWide];
      for (int k = 0; k < kWide; ++k) square[k] = int(c) + k < count_ ? pack(c + k) : Wide{};
      transpose_square(square);
      for (int k = 0; k < kWide; ++k) {
        if (first + k < s_) store(x + (first + k) * n_ + c, square[k]);
      }
    });
  }

  void solve_lanes(double* out, int first) {
    const Indices& place = sparsity_.place();
    sparsity_.solve(lanes_);
    from_lanes(out, first, [&](int c) { return lanes_[place[c]].value; });
  }

  Iterate& iterate_;
  Differences& differences_;
  Sparsity& sparsity_;
  const Pattern& pattern_;
  const int s_, count_;
  const size_t n_;
  int entries_ = 0;
  bool is_new_ = false;           // since the factors were made
  int64_t version_ = -1;          // of the scheme, for gamma_
  Packs slopes_;                  // [pack of nodes][entry]
  Packs lanes_;                   // for each column, in the order of the factors
  Vector magnitudes_, diagonal_;  // at the last node
  Vector gamma_, twice_, response_, explained_, errors_;
};

}  // namespace fdefast::collocation
