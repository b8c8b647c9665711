// One quantity that obeys the scheme as it moves from panel to panel: the solution, or a tangent.
#pragma once

#include "collocation/modes.h"

namespace fdefast::collocation {

class Track {
 public:
  Scheme& scheme;
  const int s;
  const size_t n;
  Vector start, slope;      // y0 and dy0, for each column
  Vector states;            // the last state, then the stage array Y
  Vector known, k, last_k;  // stage arrays, and K at the last state
  Vector peak, slack;       // the largest magnitude so far, and the error that is always allowed

  Track(Scheme& scheme, const std::vector<int>& order_of)
      : scheme(scheme),
        s(scheme.s),
        n(round_up(order_of.size(), kWide)),
        start(n),
        slope(n),
        states((s + 1) * n),
        known(s * n),
        k(s * n),
        last_k(n),
        peak(n),
        slack(n),
        order_of_(order_of),
        modes_(scheme, order_of),
        history_(s * n) {}

  double* y() { return &states[n]; }

  // Call once `start` is set.
  void begin() {
    for (size_t c = 0; c < n; ++c) peak[c] = std::abs(states[c] = start[c]);
  }

  // Sets `known`, and a guess at K, for the panel that the scheme is prepared for.
  void open(const Panel& panel) {
    const Nodes& nodes = scheme.method.nodes;
    const bool differential = scheme.method.differential;
    modes_.read(history_.data());
    for (int i = 0; i < s; ++i) {
      const double t = panel.start + panel.h * nodes.at[i];
      const bool repeats = differential || nodes.at[i] == 0;
      each_pack(n, [&](size_t c) {
        const Wide base = load(&start[c]) + t * load(&slope[c]);
        store(&known[i * n + c], repeats ? load(&states[c]) : base + load(&history_[i * n + c]));
        store(&k[i * n + c], load(&last_k[c]));
      });
    }
    if (differential) scheme.weights.apply(history_.data(), known.data(), known.data(), false, -1);
  }

  // The slope of the fractional integral at the nodes in its order, with the density held fixed.
  void order_slope(double* out) {
    modes_.read(out, true);
    scheme.slopes.apply(density(), out, out);
  }

  // The largest ratio of a column's error to its tolerance. The error is read off the last Legendre
  // coefficients of the states, and off `extra`, a stage array, where there is one. `relief` scales
  // it, for each order.
  double error(double rtol, const double* extra, const Vector& relief) {
    const double* tails = scheme.method.nodes.tails;
    Largest largest;
    each_pack(n, [&](size_t c) {
      Wide last{}, before{}, most{};
      for (int i = 1; i <= s; ++i) {
        const Wide value = load(&states[i * n + c]), change = value - load(&states[c]);
        before += tails[i] * change;
        last += tails[s + 1 + i] * change;
        most = greater(most, math::abs(value));
      }
      // The last coefficient alone may be small by chance.
      Wide error = greater(math::abs(last), 0.1 * math::abs(before));
      for (int i = 0; extra && i < s; ++i)
        error = greater(error, math::abs(load(extra + i * n + c)));
      // A column that leaves zero looks alike at every scale, so its first fair attempt sets one.
      const Wide old = load(&peak[c]);
      store(&peak[c], select((old == 0) & (error < 0.25 * most), 0.25 * most, old));
      if (!relief.empty()) {
        error *= make_pack<double>(
            [&](int lane) { return relief[order_of_[lesser(c + lane, order_of_.size() - 1)]]; });
      }
      largest.see(error / (rtol * greater(old, most) + load(&slack[c]) + kTiny));
    });
    return largest.value();
  }

  // Accepts the panel.
  void close() {
    modes_.write(density());
    each_pack(n, [&](size_t c) {
      Wide most = load(&peak[c]);
      for (int i = 1; i <= s; ++i) most = greater(most, math::abs(load(&states[i * n + c])));
      store(&peak[c], most);
      store(&states[c], load(&states[s * n + c]));
      store(&last_k[c], load(&k[(s - 1) * n + c]));
    });
  }

  // Writes `count` columns from `first` on, with the weights of Nodes::interpolate.
  template <class T>
  void sample(const double* weights, size_t first, size_t count, T* out) const {
    each_pack(count, [&](size_t c) {
      Wide sum{};
      for (int i = 0; i <= s; ++i) sum += weights[i] * load(&states[i * n + first + c], count - c);
      narrow(out + c, sum, count - c);
    });
  }

 private:
  const double* density() {
    if (!scheme.method.differential) return k.data();
    density_.resize(k.size());
    for (size_t i = 0; i < k.size(); ++i) density_[i] = k[i] - history_[i];
    scheme.to_density.apply(density_.data(), nullptr, density_.data());
    return density_.data();
  }

  const std::vector<int>& order_of_;
  Modes modes_;
  Vector history_, density_;
};

}  // namespace fdefast::collocation
