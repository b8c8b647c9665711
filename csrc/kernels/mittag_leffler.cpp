#include "core/mittag_leffler.h"

FDEFAST_KERNEL(mittag_leffler, MittagLeffler);
FDEFAST_KERNEL(mittag_leffler_derivatives, MittagLefflerDerivatives);
