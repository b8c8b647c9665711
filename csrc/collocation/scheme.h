// The weights of collocation on one panel.
//
// With K the values of f at the nodes, the states there are Y = known + W K, in either form:
//
//   integral      y = y0 + t dy0 + I^a f. The density f is a polynomial on each panel, so
//                 known = y0 + t dy0 + history, and W is I^a within the panel.
//   differential  I^(1-a) y' = f, where a may vary with t. The density G = y' is a polynomial, so
//                 V G + history = K and Y = y_n + h A G, with V = I^(1-a) and A = I^1 within the
//                 panel. Then W = h A V^-1 and known = y_n - W history.
//
// The history is the integral over all earlier panels, which modes.h keeps.
#pragma once

#include <map>

#include "collocation/band.h"
#include "collocation/nodes.h"
#include "core/mode_ladder.h"

namespace fdefast::collocation {

// A matrix over the stages, for each column.
class StageMatrix {
 public:
  // entry(order, i * s + j) for the columns' orders.
  template <class F>
  void fill(int s, const std::vector<int>& order_of, bool uniform, F entry) {
    s_ = s;
    stride_ = round_up(int(order_of.size()), kWide);
    step_ = uniform ? 1 : stride_;
    entries_.resize(size_t(s) * s * step_);
    for (size_t k = 0; uniform && k < size_t(s * s); ++k) entries_[k] = entry(0, k);
    for (size_t k = 0; !uniform && k < size_t(s * s); ++k) {
      for (size_t c = 0; c < order_of.size(); ++c) entries_[k * step_ + c] = entry(order_of[c], k);
    }
  }

  double at(int i, int j, int column) const {
    return entries_[size_t(i * s_ + j) * step_ + (step_ > 1 ? column : 0)];
  }

  // out = base + sign * M x, or with the transpose. `base` may be null, and `out` either operand.
  FDE_OUTLINE void apply(const double* x, const double* base, double* out, bool transposed = false,
                         double sign = 1) const {
    const size_t n = stride_, across = step_ * (transposed ? s_ : 1);
    const size_t down = step_ * (transposed ? 1 : s_);
    with_stages(s_, [&](auto stages) {
      constexpr int kStages = stages;
      each_pack(n, [&](size_t c) {
        Wide in[kStages];
        for (int j = 0; j < kStages; ++j) in[j] = load(x + j * n + c);
        FDE_UNROLL_BY(1)
        for (int i = 0; i < kStages; ++i) {
          const double* row = entries_.data() + i * down;
          Wide sum{};
          if (step_ == 1) {
            for (int j = 0; j < kStages; ++j) sum += row[j * across] * in[j];
          } else {
            for (int j = 0; j < kStages; ++j) sum += load(row + j * across + c) * in[j];
          }
          store(out + i * n + c, base ? load(base + i * n + c) + sign * sum : sign * sum);
        }
      });
    });
  }

 private:
  int s_ = 0, stride_ = 0, step_ = 1;
  Vector entries_;
};

// What is the same for every trajectory of a solve.
struct Method {
  Nodes nodes;
  bool differential, variable;
  double span, digits;  // the history is good to exp(-digits)

  Method(Call& call, const Nodes& nodes)
      : nodes(nodes),
        differential(call.integer("differential")),
        variable(call.integer("variable")),
        span(call.real("span")),
        digits(call.real("digits")) {}
};

class Scheme {
 public:
  static constexpr int kSlow = 16;

  const Method& method;
  const Progress& progress;  // for all that works on these columns
  const int s;
  std::vector<int> order_of;  // each column's place in `orders`
  Vector orders;              // the distinct ones
  double h = 0;
  int64_t version = 0;  // changes with the weights
  int packs = 0;        // of the modes that last until the first node

  StageMatrix weights, inverse;  // W and W^-1
  StageMatrix to_density;        // V^-1
  StageMatrix slopes;            // of the integral within the panel, in its order

  // `alpha` has an order for each column, unless the order varies.
  Scheme(const Method& method, const double* alpha, int columns, bool wants_slopes,
         const Progress& progress)
      : method(method),
        progress(progress),
        s(method.nodes.s),
        order_of(columns),
        wants_slopes_(wants_slopes),
        ladder_{kPi * kPi / (method.digits + 3), -std::log(method.span)},
        area_(s * s),
        ones_(kWide, 1.0) {
    std::map<double, int> places;
    for (int c = 0; c < columns; ++c) {
      const double a = method.variable ? 1 : alpha[c];
      const auto [place, is_new] = places.try_emplace(a, int(orders.size()));
      if (is_new) orders.push_back(a);
      order_of[c] = place->second;
    }
    Dual row[kMostStages];
    for (int i = 0; i < s; ++i) {
      integrate(1, i, row);
      for (int j = 0; j < s; ++j) area_[i * s + j] = row[j].value;
    }
    kernels_.resize(method.variable ? s : orders.size());
    units_.resize(orders.size() * s * s);
    if (method.variable) return;
    for (size_t o = 0; o < orders.size(); ++o) {
      set_kernel(o, orders[o]);
      for (int i = 0; i < s; ++i) integrate(kernels_[o].order, i, &units_[(o * s + i) * s]);
    }
    derive_units();
  }

  double highest_order() const { return *std::max_element(orders.begin(), orders.end()); }

  // At order 1 the history is the last state. Reading it from there keeps the digits of a state
  // that has become far smaller than y0.
  bool is_memoryless(int order) const { return !method.differential && orders[order] == 1; }

  // `varying` has the order at each node, where it varies.
  void prepare(double length, const double* varying) {
    if (length == h && !method.variable) return;
    h = length;
    ++version;
    const double gap = h * method.nodes.at[method.nodes.starts_at_zero()];
    const double rungs = (std::log(method.digits / gap) - ladder_.log_top) / ladder_.spacing;
    packs = ceil_div(kSlow + greater(0, int(rungs)) + 1, kWide);
    while (int(rates_.size()) < packs * kWide) rates_.push_back(ladder_.rate(rates_.size()));
    if (method.variable) {
      freeze_orders(varying);
    } else {
      scale_weights();
      extend_coefficients();
    }
    set_decay();
    if (method.variable) weigh_decay();
    ready_packs_ = 0;
  }

  // What a constant K of 1 adds to a column over the panel: h^a / Gamma(a + 1).
  double gain(int column) const {
    double sum = 0;
    for (int j = 0; j < s; ++j) sum += weights.at(s - 1, j, column);
    return sum;
  }

  // The history at node i is the sum over q of decay[i][q] coefficient[q] mode[q]. Tables over
  // modes come a pack at a time: [pack][s][kWide], and [pack][order][kWide].
  struct Reading {
    const double *decay, *coefficients;
    size_t pack_stride;
  };
  Reading reading(bool slope) const {
    if (method.variable) return {decay_[slope].data(), ones_.data(), 0};
    return {decay_[0].data(), coefficients_[slope].data(), orders.size() * kWide};
  }

  // Over this panel, mode += loss mode + sum_j moments[j] density[j].
  struct Writing {
    const double *moments, *loss;
  };
  Writing writing(int count) {
    if (ready_packs_ < count) {
      moments_.resize(size_t(count) * s * kWide);
      loss_.resize(count * kWide);
      for (; ready_packs_ < count; ++ready_packs_) {
        const int q = ready_packs_ * kWide;
        store(&loss_[q], moments(h, ready_packs_, &moments_[q * s]));
      }
    }
    return {moments_.data(), loss_.data()};
  }

  // Writes the integrals of each node's Lagrange polynomial against a pack of modes over a panel
  // of this length, and returns their loss. For P_k the integral is exp(-x) i_k(x), with i_k the
  // modified spherical Bessel function, whose recurrence is stable upward only for large x.
  Wide moments(double length, int pack, double* out) const {
    constexpr double kLarge = 20;
    const Wide x = load(&rates_[pack * kWide]) * (length / 2), reciprocal = 1 / x;
    const Wide loss = math::expm1(greater(-2 * x, splat(-80.0)));
    Wide m[kMostStages + 1] = {-0.5 * loss * reciprocal}, downward[kMostStages] = {};
    if (x[0] < kLarge) {
      // Miller's recurrence for i_k / x^k, up to a factor. Half of the slow rates are negative.
      const Wide small = lesser(x, splat(kLarge));
      const int top = 8 + int(std::sqrt(s * s + 37 * greater(small[kWide - 1], 0.0)));
      Wide above{}, current = splat(1.0);
      for (int k = top; k > 0; --k) {
        above = std::exchange(current, double(2 * k + 1) * current + small * small * above);
        if (k <= s) downward[k - 1] = current;
      }
      Wide factor = m[0] / downward[0];
      for (int k = 1; k < s; ++k) downward[k] *= factor *= small;
    }
    for (int k = 1; k < s; ++k) {
      const Wide upward = k == 1 ? (1 + 0.5 * loss - m[0]) * reciprocal
                                 : m[k - 2] - double(2 * k - 1) * reciprocal * m[k - 1];
      m[k] = select(x < kLarge, downward[k], upward);
    }
    with_stages(s, [&](auto stages) {
      constexpr int kStages = stages;
      Wide sums[kStages] = {};
      for (int k = 0; k < kStages; ++k) {
        FDE_UNROLL
        for (int j = 0; j < kStages; ++j)
          sums[j] += m[k] * method.nodes.to_legendre[k * kStages + j];
      }
      for (int j = 0; j < kStages; ++j) store(out + j * kWide, sums[j] * length);
    });
    return loss;
  }

 private:
  struct Kernel {
    Dual order, sine, slow[kSlow];
  };

  void set_kernel(size_t index, double alpha) {
    Kernel& kernel = kernels_[index];
    kernel.order = Dual(method.differential ? 1 - alpha : alpha, 1);
    kernel.sine = sin(kernel.order * kPi);
    ladder_.slow_coefficients(kernel.order, kernel.slow);
  }
  Dual coefficient(const Kernel& kernel, int q) const {
    return q < kSlow ? kernel.slow[q] : ladder_.fast_coefficient(kernel.order, kernel.sine, q);
  }

  // Row i of I^a on the unit panel. It takes the shifted Legendre polynomial P_k to
  // x^a k! / Gamma(k + a + 1) times the Jacobi polynomial P_k^(-a, a).
  void integrate(Dual a, int i, Dual* row) const {
    const double x = method.nodes.at[i], z = 2 * x - 1;
    std::fill_n(row, s, Dual());
    if (x == 0) return;
    Dual factor = exp(a * std::log(x)) / gamma(a + 1), before, jacobi = 1;
    for (int k = 0; k < s; ++k) {
      const Dual term = factor * jacobi;
      for (int j = 0; j < s; ++j) row[j] = row[j] + term * method.nodes.to_legendre[k * s + j];
      const Dual next =
          k == 0 ? z - a : (jacobi * ((2 * k + 1) * z) - before * (k * k - a * a) / k) / (k + 1);
      before = jacobi;
      jacobi = next;
      factor = factor * (k + 1.0) / (a + (k + 1));
    }
  }

  // W, its inverse and V^-1 from the integral in `units_`.
  void derive_units() {
    const int size = s * s;
    for (Vector& unit : derived_) unit.assign(units_.size(), 0);
    for (size_t first = 0; first < units_.size(); first += size) {
      double matrix[kMostStages * kMostStages];
      double *w = &derived_[0][first], *to_density = &derived_[2][first];
      for (int k = 0; k < size; ++k) matrix[k] = units_[first + k].value;
      if (method.differential) {
        invert(s, matrix, to_density);
        for (int k = 0; k < size; ++k) {
          for (int j = 0; j < s; ++j) w[k] += area_[k / s * s + j] * to_density[j * s + k % s];
        }
        std::copy_n(w, size, matrix);
      } else {
        std::copy_n(matrix, size, w);
      }
      if (method.nodes.starts_at_zero()) matrix[0] = 1;  // that row is empty
      invert(s, matrix, &derived_[1][first]);
    }
  }

  // powers[o] is what the integral of order o is multiplied by.
  void fill_matrices(const std::vector<Dual>& powers) {
    const size_t size = s * s;
    auto fill = [&](StageMatrix& matrix, const Vector& unit, auto factor) {
      factors_.clear();
      for (const Dual& power : powers) factors_.push_back(factor(power.value));
      matrix.fill(s, order_of, orders.size() == 1,
                  [&](size_t o, size_t k) { return unit[o * size + k] * factors_[o]; });
    };
    auto scale = [&](double power) { return method.differential ? h / power : power; };
    fill(weights, derived_[0], scale);
    fill(inverse, derived_[1], [&](double power) { return 1 / scale(power); });
    if (method.differential) fill(to_density, derived_[2], [](double power) { return 1 / power; });
    if (wants_slopes_) {
      slopes.fill(s, order_of, orders.size() == 1,
                  [&](size_t o, size_t k) { return (units_[o * size + k] * powers[o]).slope; });
    }
  }

  void scale_weights() {
    powers_.clear();
    for (const Kernel& kernel : kernels_) powers_.push_back(exp(kernel.order * std::log(h)));
    fill_matrices(powers_);
  }

  void freeze_orders(const double* alpha) {
    for (int i = 0; i < s; ++i) {
      set_kernel(i, alpha[i]);
      const Dual power = exp(kernels_[i].order * std::log(h));
      integrate(kernels_[i].order, i, &units_[i * s]);
      for (int j = 0; j < s; ++j) units_[i * s + j] = units_[i * s + j] * power;
    }
    derive_units();
    fill_matrices({Dual(1)});
    orders[0] = *std::max_element(alpha, alpha + s);
  }

  void extend_coefficients() {
    for (int pack = coefficients_[0].size() / (orders.size() * kWide); pack < packs; ++pack) {
      for (const Kernel& kernel : kernels_) {
        for (int lane = 0; lane < kWide; ++lane) {
          const Dual c = coefficient(kernel, pack * kWide + lane);
          coefficients_[0].push_back(c.value);
          coefficients_[1].push_back(c.slope);
        }
      }
    }
  }

  // A node at 0 repeats the last state, and so reads no history.
  void set_decay() {
    decay_[0].assign(size_t(packs) * s * kWide, 0);
    for (int pack = 0; pack < packs; ++pack) {
      for (int i = method.nodes.starts_at_zero(); i < s; ++i) {
        const Wide z = load(&rates_[pack * kWide]) * (h * method.nodes.at[i]);
        const Wide decay = math::exp(-lesser(z, splat(80.0)));
        store(&decay_[0][(pack * s + i) * kWide], select(z < 80, decay, Wide{}));
      }
    }
  }

  // Each node has its own order, so the coefficients go into its row.
  void weigh_decay() {
    decay_[1].resize(decay_[0].size());
    for (size_t k = 0; k < decay_[0].size(); ++k) {
      const Dual c = coefficient(kernels_[k / kWide % s], k / kWide / s * kWide + k % kWide);
      decay_[1][k] = decay_[0][k] * c.slope;
      decay_[0][k] *= c.value;
    }
  }

  const bool wants_slopes_;
  const ModeLadder<kSlow, true> ladder_;
  std::vector<Kernel> kernels_;  // for each order, or each node
  std::vector<Dual> units_;      // [order][s][s]
  std::vector<Dual> powers_;
  Vector derived_[3], area_, ones_, factors_;
  Vector rates_, decay_[2], coefficients_[2], moments_, loss_;
  int ready_packs_ = 0;
};

}  // namespace fdefast::collocation
