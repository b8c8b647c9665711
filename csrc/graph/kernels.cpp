#include "graph/phase.h"

FDEFAST_KERNEL(compress_rows, CompressRows);
FDEFAST_KERNEL(graph_phase, Phase);
