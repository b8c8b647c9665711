#include "core/fixed_step_loop.h"

FDEFAST_KERNEL(fixed_step_solve, FixedStepSolve);
FDEFAST_KERNEL(fixed_step_adjoint, FixedStepAdjoint);
