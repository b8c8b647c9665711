// One quantity that obeys the scheme as it moves from panel to panel: the solution, or a tangent.
#pragma once

#include "collocation/modes.h"

namespace fdefast::collocation {

class Track {
 public:
  Scheme& scheme;
  const int s;
  const size_t n;
  const std::vector<int>& order_of;
  Vector start, slope;      // y0 and dy0, for each column
  Vector states;            // the last state, then the stage array Y
  Vector known, k, last_k;  // stage arrays, and K at the last state
  Vector peak;              // the largest magnitude before this panel
  Vector scale;             // the same, or more where a rejected panel has shown what is to come

  Track(Scheme& scheme, const std::vector<int>& order_of)
      : scheme(scheme),
        s(scheme.s),
        n(round_up(order_of.size(), kWide)),
        order_of(order_of),
        start(n),
        slope(n),
        states((s + 1) * n),
        known(s * n),
        k(s * n),
        last_k(n),
        peak(n),
        scale(n),
        modes_(scheme, order_of),
        history_(s * n),
        memoryless_(n) {
    for (size_t c = 0; c < order_of.size(); ++c) memoryless_[c] = scheme.is_memoryless(order_of[c]);
    scheme.progress.poll_after(s * n);
  }

  double* y() { return &states[n]; }
  const double* y() const { return &states[n]; }

  // Call once `start` is set.
  void begin() {
    for (size_t c = 0; c < n; ++c) scale[c] = peak[c] = std::abs(states[c] = start[c]);
  }

  // Sets `known`, and a guess at K, for the panel from `time` that the scheme is prepared for.
  void open(double time) {
    const Nodes& nodes = scheme.method.nodes;
    const bool differential = scheme.method.differential;
    modes_.read(history_.data());
    for (int i = 0; i < s; ++i) {
      const double t = time + scheme.h * nodes.at[i];
      const double repeats = differential || nodes.at[i] == 0;
      each_pack(n, [&](size_t c) {
        const Wide remembered = load(&start[c]) + t * load(&slope[c]) + load(&history_[i * n + c]);
        store(&known[i * n + c],
              select(load(&memoryless_[c]) + repeats > 0, load(&states[c]), remembered));
        store(&k[i * n + c], load(&last_k[c]));
      });
    }
    if (differential) scheme.weights.apply(history_.data(), known.data(), known.data(), false, -1);
  }

  // The slope of the fractional integral at the nodes in its order, with the density held fixed.
  void order_slope(double* out) {
    modes_.read(out, true);
    scheme.slopes.apply(density(), out, out);
    // The last state has passed its own slope on already, where the history is read from it.
    end_slope_.assign(out + (s - 1) * n, out + s * n);
    for (size_t i = 0; !start_slope_.empty() && i < k.size(); i += n) {
      for (size_t c = 0; c < n; ++c) out[i + c] -= memoryless_[c] * start_slope_[c];
    }
  }

  // The largest magnitude at the nodes, for a pack of columns.
  Wide magnitude(size_t c) const {
    Wide most{};
    for (int i = 1; i <= s; ++i) most = greater(most, math::abs(load(&states[i * n + c])));
    return most;
  }

  double history_rounding(int column) { return 0x1p-51 * modes_.slow_terms(column); }

  // Accepts the panel.
  void close() {
    scheme.progress.poll_after(s * n);
    modes_.write(density());
    start_slope_.swap(end_slope_);
    each_pack(n, [&](size_t c) {
      store(&peak[c], greater(load(&peak[c]), magnitude(c)));
      store(&scale[c], greater(load(&scale[c]), load(&peak[c])));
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

  Modes modes_;
  Vector history_, density_, start_slope_, end_slope_;
  Vector memoryless_;  // 1 or 0, for each column
};

}  // namespace fdefast::collocation
