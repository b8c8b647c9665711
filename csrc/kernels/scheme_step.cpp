#include "core/scheme_step.h"

FDEFAST_KERNEL(scheme_step, SchemeStep);
FDEFAST_KERNEL(scheme_step_adjoint, SchemeStepAdjoint);
