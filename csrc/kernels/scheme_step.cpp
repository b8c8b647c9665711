#include "core/scheme_step.h"

#include "core/scheme.h"
#include "core/tableau.h"

namespace fdefast {

template <class T>
using ModesStep = SchemeStep<T, ModeSums<T>>;
template <class T>
using ModesStepAdjoint = SchemeStepAdjoint<T, ModeSums<T>>;
template <class T>
using TableauStep = SchemeStep<T, Tableau<T>>;
template <class T>
using TableauStepAdjoint = SchemeStepAdjoint<T, Tableau<T>>;

}  // namespace fdefast

FDEFAST_KERNEL(modes_step, ModesStep);
FDEFAST_KERNEL(modes_step_adjoint, ModesStepAdjoint);
FDEFAST_KERNEL(tableau_step, TableauStep);
FDEFAST_KERNEL(tableau_step_adjoint, TableauStepAdjoint);
