// The order of an explicit solve's work; `Scheme` in fdefast/_kernels/scheme.py mirrors it.
//
// Row r of a scheme makes a point. The first rows each follow an evaluation of f, and f is next
// evaluated at their point. A step has `stages` of them: the last makes a state of the solution,
// and the others guesses at it. Any further rows only make outputs.
#pragma once

#include "core/launch.h"

namespace fdefast {

struct Schedule {
  int64_t steps, evaluations, rows, outputs;  // the first output is y0
  int stages;
  const int32_t* slots;  // for each row, its place in the outputs or -1. Null: all the states.

  explicit Schedule(Call& call)
      : steps(call.integer("steps")),
        evaluations(call.integer("evaluations")),
        rows(call.integer("rows")),
        outputs(call.integer("outputs")),
        stages(call.integer("stages")),
        slots(call.optional<int32_t>("slots", rows)) {
    require(stages > 0 && 0 < evaluations && evaluations <= rows &&
                evaluations <= stages * steps + 1 &&
                (slots || (rows == stages * steps && outputs == steps + 1)),
            "the schedule does not add up");
  }

  // `per_step` is `stages`, as a constant where the caller knows it.
  FDE_INLINE int64_t slot(int64_t row, unsigned per_step) const {
    if (slots) return slots[row];
    return uint64_t(row + 1) % per_step ? -1 : int64_t(uint64_t(row + 1) / per_step);
  }
};

}  // namespace fdefast
