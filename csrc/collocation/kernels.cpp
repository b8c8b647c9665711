// These kernels choose their own steps and memory, so only the CPU back ends have them.
#include "collocation/adjoint.h"
#include "collocation/linearised.h"
#include "collocation/sensitivities.h"
#include "collocation/solve.h"

namespace fdefast::collocation {

[[maybe_unused]] static const bool registered =
    register_kernel("collocation_solve", Solve<float>::launch, Solve<double>::launch) &&
    register_kernel("collocation_adjoint", Adjoint<float>::launch, Adjoint<double>::launch) &&
    register_kernel("collocation_linearised", Linearised<float>::launch,
                    Linearised<double>::launch) &&
    register_kernel("gates", launch_gates<float>, launch_gates<double>) &&
    register_kernel("sensitivities", nullptr, Sensitivities::launch);

}  // namespace fdefast::collocation
