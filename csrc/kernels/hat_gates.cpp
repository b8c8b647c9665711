#include "core/hat_gates.h"

FDEFAST_KERNEL(hat_gates, HatGates);
