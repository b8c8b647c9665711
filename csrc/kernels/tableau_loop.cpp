#include "core/fixed_step_loop.h"
#include "core/tableau.h"

namespace fdefast {

template <class T>
using TableauSolve = FixedStepSolve<T, Tableau<T>>;
template <class T>
using TableauSolveAdjoint = FixedStepAdjoint<T, Tableau<T>>;

}  // namespace fdefast

FDEFAST_KERNEL(tableau_solve, TableauSolve);
FDEFAST_KERNEL(tableau_solve_adjoint, TableauSolveAdjoint);
