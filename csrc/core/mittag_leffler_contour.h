// The quadrature rule behind the Mittag-Leffler function, and the poles that correct it.
//
//   E_{a,b}(z) = 1 / (2 pi i)  int  exp(s) s^(a-b) / (s^a - z) ds,
//
// on a path round the negative axis and every pole. The path used is the parabola s = mu w^2,
// w = 1 + i u, with the trapezoid rule in u. It does not depend on z, so neither do the nodes.
// A pole with residue R, on either side of the path, then adds R q / (q - 1) to the rule's sum,
// where q = exp(2 pi (w - 1) / h). That is singular at the nodes, so there are two grids, half a
// step apart (q changes sign), and each z takes the one that is further from its poles.
#pragma once

#include "core/complex_pack.h"

namespace fdefast::mittag_leffler {

using namespace complex_pack;

constexpr int kMostNodes = 64;  // of one grid, in the upper half plane
constexpr int kMostSheets = 5;  // either side of the principal one; enough for alpha up to 11

// A node at s. Its term is weight / (power - z).
struct Node {
  Complex power, weight, log_s;
  Complex weight_over_power;
  // Less the term of z^n exp(z), the weight is excess - coupling / (s - z).
  Complex s, excess, coupling;
};

struct Pole {
  Mask counts;
  Complex s, log_s, w;
  Complex fading;  // q or 1 / q, whichever is smaller, on the unshifted grid
  Real log_size;   // of alpha times the residue
};

struct Contour {
  Real alpha, beta;
  Real mu, frequency;  // 2 pi / h
  Real nodes;
  Real innermost;  // poles with a smaller Re w are one with the singularity at the origin
  // Where alpha - beta is close to a whole number n >= 0, E's leading term in 1 / z all but
  // vanishes, and near alpha = 1 they all do. Integrating E - z^n exp(z) keeps its digits.
  Mask near_exponential;
  Real n, offset;  // alpha - beta = n + offset

  FDE_DEVICE Contour(Real alpha, Real beta) : alpha(alpha), beta(beta) {
    // The path crosses the axis at the saddle of exp(s) s^-beta, or at 3 to save nodes. For a
    // negative beta it keeps closer to the negative axis, where the terms cancel less.
    mu = select(beta < 0, greater(3 + 0.4 * beta, splat(1.5)), greater(beta, splat(3.0)));
    // The step and the length each leave an error near exp(-36). The first is set by the power of
    // 1 / s at the origin, the second by the power of s far out.
    const Real singularity = greater(beta + 0.5 * alpha, splat(1.0));
    const Real growth = greater(alpha - beta + 1, Real{});
    frequency = 28 + 16 * math::sqrt(singularity);
    const Real length = math::sqrt((39 + growth + math::sqrt(80 * growth)) / mu);
    nodes = length * frequency * (0.5 / kPi);
    innermost =
        4 * singularity / (frequency + math::sqrt(frequency * frequency + 16 * mu * singularity));
    n = math::floor(alpha - beta + 0.5);
    offset = select(n == 0, alpha - beta, (alpha - 1) - (beta + (n - 1)));
    near_exponential = (n >= 0) & (math::abs(offset) < 0.01) & (alpha < 1.01);
  }

  FDE_DEVICE int most_nodes() const {
    double most = 0;
    for (int i = 0; i < kLanes<double>; ++i) most = greater(most, lane(nodes, i));
    return 1 + int(lesser(most, kMostNodes - 1.0));
  }

  // The node `steps` steps up from the axis; a half-integer on the shifted grid.
  FDE_OUTLINE Node node(Real steps) const {
    const Complex w{splat(1.0), steps * (2 * kPi) / frequency};
    Node node{};
    node.s = w * w * mu;
    const Polar form = polar(node.s);
    node.log_s = {form.log_modulus, form.half_turns * kPi};
    node.power = exp(node.log_s * alpha);
    // The node on the axis is its own mirror image, and so is counted twice.
    const Real width = select(steps == 0, mu, 2 * mu) / frequency;
    node.weight = exp(node.s + node.log_s * (alpha - beta)) * w * width;
    node.weight_over_power = node.weight * inverse(node.power);
    if (any(near_exponential)) {
      node.excess = -node.weight * expm1(node.log_s * -offset);
      node.coupling = (node.weight - node.excess) * node.s * expm1(node.log_s * (alpha - 1));
    }
    return node;
  }

  // Whether some z can have a pole on this sheet of log z.
  FDE_DEVICE bool reaches(int sheet) const {
    return sheet <= kMostSheets && any(alpha > 2.0 * sheet - 1);
  }

  // The root of s^alpha = z whose angle is pi half_turns, which is less than pi.
  FDE_OUTLINE Pole pole(Real log_modulus, Real half_turns) const {
    Pole pole;
    // Beyond these bounds exp(s) is 1, 0 or infinite all the same.
    pole.log_s = {greater(lesser(log_modulus / alpha, splat(690.0)), splat(-690.0)),
                  half_turns * kPi};
    const Real modulus = real_exp(pole.log_s.re);
    // Through the complement, Re s is exactly 0 on the imaginary axis, however large s is.
    const Real cosine = unit((0.5 - math::abs(half_turns)) * kPi).im;
    const Complex root = unit(0.5 * pole.log_s.im);
    pole.s = Complex{cosine, 2 * root.re * root.im} * modulus;
    pole.w = root * math::sqrt(modulus / mu);
    pole.log_size = pole.s.re + (1 - beta) * pole.log_s.re;
    pole.counts = (pole.w.re > innermost) & (pole.log_size > -750);
    const Complex exponent = (pole.w + splat(-1.0)) * frequency;
    const Complex far{splat(-1e3), Real{}};  // large angles are slow
    pole.fading = exp(where(modulus > 1e6 * mu, far, where(exponent.re > 0, -exponent, exponent)));
    return pole;
  }
};

}  // namespace fdefast::mittag_leffler
