// Tells an f that jumps with y, as a noisy one does everywhere, from one that is merely laborious.
#pragma once

#include "collocation/fields.h"
#include "collocation/track.h"

namespace fdefast::collocation {

// Bisects a short line through the track's last state, at each node's time, towards the larger
// change in f. That change keeps halving unless f jumps. With a `shift` of that state, it is the
// nudged f.
inline bool jumps_with_state(Field& field, const Track& track, const double* shift, double eps,
                             double rtol) {
  constexpr double kHalfLength = 0.01;  // of each column's size
  constexpr int kLastHalvings = 6;
  const size_t n = track.n, size = track.s * n;
  const int halvings = int(std::log2(kHalfLength / (16 * eps)));
  if (halvings < kLastHalvings) return false;

  Vector low(size), step(size), point(size), at_low(size), at_high(size), at_middle(size);
  const bool nudged = shift != nullptr;
  uint32_t random = 1;
  for (size_t i = 0; i < size; ++i) {
    step[i] = 2 * kHalfLength * track.peak[i % n] * next_random(random);
    low[i] = track.states[i % n] + (shift ? shift[i % n] : 0) - step[i] / 2;
    point[i] = low[i] + step[i];
  }
  field.evaluate(low.data(), at_low.data(), nudged);
  field.evaluate(point.data(), at_high.data(), nudged);
  auto largest_change = [&] {
    Largest change;
    each_pack(size, [&](size_t i) { change.see(math::abs(load(&at_high[i]) - load(&at_low[i]))); });
    return change.value();
  };
  // A jump is harmless if it is lost beside f, or cannot move y by the tolerance.
  double scale = *std::max_element(track.peak.begin(), track.peak.end()) /
                 std::pow(track.scheme.method.span, track.scheme.orders[0]);
  for (double value : at_low) scale = greater(scale, std::abs(value));

  double earlier = 0;
  for (int left = halvings; left > 0; --left) {
    if (left == kLastHalvings) earlier = largest_change();
    for (size_t i = 0; i < size; ++i) point[i] = low[i] + (step[i] /= 2);
    field.evaluate(point.data(), at_middle.data(), nudged);
    for (size_t first = 0; first < size; first += n) {
      double lean = 0;
      for (size_t i = first; i < first + n; ++i)
        lean += std::abs(at_high[i] - at_middle[i]) - std::abs(at_middle[i] - at_low[i]);
      std::copy_n(&at_middle[first], n, lean > 0 ? &at_low[first] : &at_high[first]);
      if (lean > 0) std::copy_n(&point[first], n, &low[first]);
    }
  }
  return largest_change() > greater(earlier / 4, greater(rtol, 100 * eps) * scale);
}

}  // namespace fdefast::collocation
