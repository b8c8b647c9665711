// The Mittag-Leffler function and its three first derivatives, by the rule in
// mittag_leffler_contour.h. The derivatives are those of the rule, with its nodes held still.
#pragma once

#include <limits>

#include "core/mittag_leffler_contour.h"

namespace fdefast {
namespace mittag_leffler {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

enum Part : int { kValue, kByZ, kByAlpha, kByBeta, kParts };

struct Parts {
  Complex of[kParts];
};

// A pack of arguments, in the forms that the sums need.
struct Argument {
  Complex z;
  Polar form;
  Real scale;  // 1 / max(1, about |z|), which keeps squares within range
  Complex scaled;
  Mask infinite;
  Mask small;     // 1 / Gamma(beta) is taken out, so that E - E(0) keeps its digits
  Mask decaying;  // z^n exp(z) is taken out

  FDE_DEVICE Argument(Complex given, const Contour& contour) {
    infinite = math::abs(given.re) == kInfinity;
    z = {select(infinite, math::copysign(splat(1e300), given.re), given.re), given.im};
    form = polar(z);
    scale = 1 / greater(splat(1.0), greater(math::abs(z.re), math::abs(z.im)));
    scaled = z * scale;
    small = form.log_modulus < -1;
    decaying = contour.near_exponential & (z.im == 0) & (z.re < 0) & (form.log_modulus >= -1);
  }
};

// The nodes of both grids, for arguments that share alpha and beta.
struct NodeTable {
  static constexpr int kFields = sizeof(Node) / sizeof(Complex);
  // Entry i is i / 2 steps from the axis.
  double re[kFields][2 * kMostNodes], im[kFields][2 * kMostNodes];

  FDE_DEVICE void write(int first, const Node& node) {
    const Complex fields[kFields] = {node.power, node.weight, node.log_s,   node.weight_over_power,
                                     node.s,     node.excess, node.coupling};
    for (int field = 0; field < kFields; ++field) {
      store(re[field] + first, fields[field].re);
      store(im[field] + first, fields[field].im);
    }
  }

  FDE_DEVICE Node read(int index, Mask shifted) const {
    auto pick = [&](const double* row) {
      return select(shifted, splat(row[2 * index + 1]), splat(row[2 * index]));
    };
    auto at = [&](int field) { return Complex{pick(re[field]), pick(im[field])}; };
    return {at(0), at(1), at(2), at(3), at(4), at(5), at(6)};
  }
};

FDE_OUTLINE inline double reciprocal_gamma(double x) {
  return x <= 0 && x == std::floor(x) ? 0 : 1 / std::tgamma(x);
}

// Calls visit(pole) for every pole that counts for some argument.
template <class F>
FDE_DEVICE void each_pole(const Contour& contour, const Argument& at, F visit) {
  for (int index = 0; contour.reaches((index + 1) / 2); ++index) {
    const int sheet = index % 2 ? -(index + 1) / 2 : index / 2;
    const Real half_turns = (at.form.half_turns + 2.0 * sheet) / contour.alpha;
    const Mask principal = math::abs(half_turns) < 1;
    if (!any(principal)) continue;
    Pole pole = contour.pole(at.form.log_modulus, select(principal, half_turns, Real{}));
    pole.counts = pole.counts & principal;
    if (any(pole.counts)) visit(pole);
  }
}

// What the poles add. Also chooses each argument's grid.
template <bool Derivatives>
FDE_DEVICE Parts pole_terms(const Contour& contour, const Argument& at, Mask& shifted) {
  Real nearest{}, largest{};
  bool found = false;
  each_pole(contour, at, [&](const Pole& pole) {
    const Mask nearer = pole.counts & (math::abs(pole.fading.re) > math::abs(nearest));
    nearest = select(nearer, pole.fading.re, nearest);
    largest = select(pole.counts, greater(largest, pole.log_size), largest);
    found = true;
  });
  shifted = nearest > 0;
  Parts sum{};
  if (!found) return sum;

  // Sums are in units of exp(largest), so that overflow comes last and never meets inf - inf.
  const Real one = splat(1.0), reciprocal = 1 / contour.alpha;
  each_pole(contour, at, [&](const Pole& pole) {
    const Complex exponent{pole.log_size - largest, pole.s.im + (1 - contour.beta) * pole.log_s.im};
    const Complex residue =
        exp(where(pole.counts, exponent, {splat(-kInfinity), Real{}})) * reciprocal;
    const Complex fading = where(pole.counts, where(shifted, -pole.fading, pole.fading), Complex{});
    const Complex series = inverse(-fading + one);
    const Complex term = residue * where(pole.w.re > 1, series, -fading * series);
    sum.of[kValue] += term;
    if constexpr (Derivatives) {
      const Complex by_log_s = term * (pole.s + (1 - contour.beta)) - residue * fading * series *
                                                                          series * pole.w *
                                                                          (0.5 * contour.frequency);
      sum.of[kByZ] += by_log_s * reciprocal;
      sum.of[kByAlpha] += (by_log_s * pole.log_s + term) * -reciprocal;
      sum.of[kByBeta] += -term * pole.log_s;
    }
  });
  if constexpr (Derivatives) {
    const Mask has_inverse = squared_modulus(at.scaled) > 1e-300;  // no pole counts otherwise
    sum.of[kByZ] = sum.of[kByZ] * where(has_inverse, inverse(at.scaled), Complex{}) * at.scale;
  }
  const Real root = real_exp(0.5 * lesser(largest, splat(1418.0)));
  for (Complex& part : sum.of) part = part * root * root;
  return sum;
}

// Adds a node's terms for z = scaled / at.scale, less the factors that all nodes share.
template <bool Derivatives>
FDE_DEVICE void add_node(const Node& node, const Argument& at, Complex scaled, bool any_decaying,
                         Parts& sum) {
  const Complex kernel = inverse(node.power * at.scale - scaled);
  Complex weight = where(at.small, node.weight_over_power, node.weight), weight_by_z{};
  if (any_decaying) {
    const Complex exponential = inverse(node.s * at.scale - scaled);
    const Complex coupled = node.coupling * exponential * at.scale;
    weight = where(at.decaying, node.excess - coupled, weight);
    weight_by_z = -coupled * exponential;
  }
  const Complex term = weight * kernel;
  sum.of[kValue] += term;
  if constexpr (Derivatives) {
    const Complex plain = node.weight * kernel, by_z = plain * kernel;
    sum.of[kByZ] += where(at.decaying, (term + weight_by_z) * kernel, by_z);
    sum.of[kByAlpha] += by_z * node.log_s;
    sum.of[kByBeta] += plain * node.log_s;
  }
}

// The trapezoid rule. The nodes below the axis give the conjugate of the upper ones at conj(z).
template <bool Derivatives>
FDE_DEVICE Parts node_terms(const Contour& contour, const NodeTable* table, const Argument& at,
                            Mask shifted) {
  const int nodes = contour.most_nodes();
  const bool any_decaying = any(at.decaying), any_complex = any(at.z.im != 0);
  Parts sum{}, mirror{};
  auto add = [&](const Node& node) __attribute__((always_inline)) {
    add_node<Derivatives>(node, at, at.scaled, any_decaying, sum);
    if (any_complex) add_node<Derivatives>(node, at, conj(at.scaled), any_decaying, mirror);
  };
  if (table) {
    FDE_UNROLL_BY(1)
    for (int k = 0; k < nodes; ++k) add(table->read(k, shifted));
  } else {
    const Real first = select(shifted, splat(0.5), Real{});
    FDE_UNROLL_BY(1)
    for (int k = 0; k < nodes; ++k) add(contour.node(first + double(k)));
  }
  const Real scale = select(at.infinite, Real{}, at.scale);
  FDE_UNROLL
  for (int part = 0; part < kParts; ++part) {
    sum.of[part] = (sum.of[part] + conj(any_complex ? mirror.of[part] : sum.of[part])) * scale;
  }
  sum.of[kValue] = where(at.small, sum.of[kValue] * at.z, sum.of[kValue]);
  sum.of[kByZ] = sum.of[kByZ] * scale;
  sum.of[kByAlpha] = -sum.of[kByAlpha] * at.scaled;
  sum.of[kByBeta] = -sum.of[kByBeta];
  return sum;
}

// Puts back what Argument says is taken out.
FDE_DEVICE void add_closed_forms(const Contour& contour, const Argument& at, Real at_zero,
                                 Parts& sum) {
  sum.of[kValue].re += select(at.small, at_zero, Real{});
  if (!any(at.decaying)) return;
  const Real size = real_exp(at.z.re + contour.n * at.form.log_modulus);
  const Real term = select(math::floor(0.5 * contour.n) == 0.5 * contour.n, size, -size);
  sum.of[kValue].re += select(at.decaying, term, Real{});
  sum.of[kByZ].re += select(at.decaying, term * (1 + contour.n / at.z.re), Real{});
}

// Writes E(z), or its derivatives in z, alpha and beta, one after another.
template <bool Derivatives>
struct Kernel {
  static constexpr int kFirst = Derivatives ? kByZ : kValue, kOutputs = Derivatives ? 3 : 1;

  int64_t count;
  bool shared;  // alpha and beta are one number each, and not one for each z
  const double *re, *im, *alpha, *beta;
  double *result_re, *result_im;

  explicit Kernel(Call& call)
      : count(call.integer("count")),
        shared(call.integer("shared")),
        re(call.array<double>("re", count)),
        im(call.optional<double>("im", count)),
        alpha(call.array<double>("alpha", shared ? 1 : count)),
        beta(call.array<double>("beta", shared ? 1 : count)),
        result_re(call.output<double>("re", kOutputs * count)),
        result_im(im ? call.output<double>("im", kOutputs * count) : nullptr) {}

  // For real z, each with its own alpha and beta.
  Kernel(int64_t count, const double* z, const double* alpha, const double* beta, double* results)
      : count(count),
        shared(false),
        re(z),
        im(nullptr),
        alpha(alpha),
        beta(beta),
        result_re(results),
        result_im(nullptr) {}

  Geometry geometry(const Limits& limits) const {
    Geometry geometry = spread(count, shared ? 1024 : 128, limits);
    geometry.shared_bytes = shared || !Team::kOnGpu ? sizeof(NodeTable) : 0;
    return geometry;
  }

  FDE_DEVICE void operator()(Team& team) const {
    NodeTable* table = reinterpret_cast<NodeTable*>(team.shared);
    Contour contour(splat(*alpha), splat(*beta));
    Real at_zero{};
    auto tabulate = [&]() __attribute__((always_inline)) {
      team.each<double>(2 * contour.most_nodes(), [&](int first) {
        const Real steps = make_pack<double>([&](int i) { return 0.5 * (first + i); });
        table->write(first, contour.node(steps));
      });
      team.sync();
      at_zero = splat(reciprocal_gamma(lane(contour.beta, 0)));
    };
    bool tabulated = shared;
    if (shared) tabulate();
    team.each_in_launch<double>(count, [&](int64_t first) {
      if (!shared) {
        const Real a = padded(alpha, first), b = padded(beta, first);
        if (!tabulated || any((a != contour.alpha) | (b != contour.beta))) {
          contour = Contour(a, b);
          // A CPU task has the table to itself, so it can serve each run of equal parameters.
          tabulated = !Team::kOnGpu && !any((a != lane(a, 0)) | (b != lane(b, 0)));
          if (tabulated) tabulate();
        }
      }
      const int64_t left = count - first;
      const Argument at({load(re + first, left), im ? load(im + first, left) : Real{}}, contour);
      if (!tabulated && !Derivatives && any(at.small)) {
        at_zero = make_pack<double>([&](int i) { return reciprocal_gamma(lane(contour.beta, i)); });
      }
      Mask shifted;
      const Parts poles = pole_terms<Derivatives>(contour, at, shifted);
      Parts sum = node_terms<Derivatives>(contour, tabulated ? table : nullptr, at, shifted);
      add_closed_forms(contour, at, at_zero, sum);
      // Along the real axis E has a limit, unless it oscillates for ever.
      const Mask no_limit = at.infinite & ((at.z.im != 0) | ((at.z.re < 0) & (contour.alpha >= 2)));
      FDE_UNROLL
      for (int output = 0; output < kOutputs; ++output) {
        Complex result = sum.of[kFirst + output] + poles.of[kFirst + output];
        result.im = select(at.z.im == 0, Real{}, result.im);
        result = where(no_limit | (contour.alpha <= 0), {splat(kNan), splat(kNan)}, result);
        store(result_re + output * count + first, result.re, left);
        if (im) store(result_im + output * count + first, result.im, left);
      }
    });
  }

 private:
  // Spare lanes repeat the last entry, since alpha = 0 has no contour.
  FDE_DEVICE Real padded(const double* from, int64_t first) const {
    if (first + kLanes<double> <= count) return load(from + first);
    return make_pack<double>([&](int i) { return from[lesser(first + i, count - 1)]; });
  }
};

}  // namespace mittag_leffler

// The rule cancels too much for float, so both dtypes name the kernel in double.
template <class>
using MittagLeffler = mittag_leffler::Kernel<false>;
template <class>
using MittagLefflerDerivatives = mittag_leffler::Kernel<true>;

}  // namespace fdefast
