#include "core/quadrature.h"

#include "core/gauss_jacobi.h"

FDEFAST_KERNEL(gauss_jacobi, GaussJacobi);
FDEFAST_KERNEL(place_nodes, PlaceNodes);
FDEFAST_KERNEL(place_nodes_backward, PlaceNodesBackward);
FDEFAST_KERNEL(weighted_sum, WeightedSum);
FDEFAST_KERNEL(weighted_sum_backward, WeightedSumBackward);
