#include "core/history_tables.h"

FDEFAST_KERNEL(history_tables, MakeHistoryTables);
