// Gathers how a solve by "euler" or "pece" grew. fdefast/_solver/growth.py defines the fields.
#pragma once

#include "team.h"

namespace fdefast {

// A scheme's first rows of memory. Those before kGrowthRows are the result.
enum GaugeRow { kStart, kEarlyPeak, kPeak, kVariation, kLastError, kDefect, kGuess, kGaugeRows };
constexpr int kGrowthRows = kDefect;

// For step n of one pack of columns, whose rows `Rows` can get and set.
template <class T, class Rows>
class Gauge {
  using V = Pack<T>;

 public:
  FDE_DEVICE static void start(const Rows& rows, V y0) {
    rows.set(kStart, y0);
    rows.set(kEarlyPeak, math::abs(y0));
    rows.set(kPeak, math::abs(y0));
  }

  // It reads its rows before the scheme writes any, so that on the GPU the loads overlap.
  FDE_DEVICE Gauge(const Rows& rows, int64_t n, int64_t steps)
      : rows_(rows),
        n_(n),
        steps_(steps),
        peak_(rows.get(kPeak)),
        defect_(rows.get(kDefect)),
        variation_(rows.get(kVariation)) {}

  FDE_DEVICE void euler(V y, V before) const {
    const V defect = T(0.5) * (y - before);
    if (n_ + 1 == steps_) rows_.set(kLastError, defect - defect_);
    note_peak(y);
    note_defect(defect);
  }

  // `defect` is what a second correction would have changed in the last state.
  FDE_DEVICE void predictor(V y, V defect) const {
    if (n_ + 2 >= steps_) rows_.set(kGuess, y);
    note_defect(n_ == 0 ? V{} : defect);
  }

  FDE_DEVICE void corrector(V y) const {
    if (n_ + 2 == steps_) rows_.set(kLastError, y - rows_.get(kGuess));
    if (n_ + 1 == steps_) {
      const V change = y - rows_.get(kGuess) - rows_.get(kLastError), defect = math::abs(defect_);
      rows_.set(kLastError,
                select(defect > math::abs(change), defect, change));  // NaN gets through
    }
    note_peak(y);
  }

  FDE_DEVICE void note_peak(V y) const {
    const V peak = greater(peak_, math::abs(y));
    rows_.set(kPeak, peak);
    if (n_ + 1 == steps_ / 2) rows_.set(kEarlyPeak, peak);
  }

 private:
  FDE_DEVICE void note_defect(V defect) const {
    rows_.set(kDefect, defect);
    if (n_ >= 2) rows_.set(kVariation, variation_ + math::abs(defect - defect_));
  }

  const Rows& rows_;
  const int64_t n_, steps_;
  const V peak_, defect_, variation_;
};

}  // namespace fdefast
