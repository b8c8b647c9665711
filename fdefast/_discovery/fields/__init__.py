"""Discovery for fields in one space dimension: the weak form proposes, and simulation decides."""
