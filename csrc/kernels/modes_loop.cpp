#include "core/fixed_step_loop.h"
#include "core/scheme.h"

namespace fdefast {

template <class T>
using ModesSolve = FixedStepSolve<T, ModeSums<T>>;
template <class T>
using ModesSolveAdjoint = FixedStepAdjoint<T, ModeSums<T>>;

}  // namespace fdefast

FDEFAST_KERNEL(modes_solve, ModesSolve);
FDEFAST_KERNEL(modes_solve_adjoint, ModesSolveAdjoint);
