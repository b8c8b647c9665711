#include "core/causal_sum.h"

#include "core/causal_product.h"
#include "core/causal_sum_uneven.h"

FDEFAST_KERNEL(chunk_tables, MakeChunkTables);
FDEFAST_KERNEL(causal_sum, CausalSum);
FDEFAST_KERNEL(causal_product, CausalProduct);
FDEFAST_KERNEL(uneven_causal_sum, UnevenCausalSum);
