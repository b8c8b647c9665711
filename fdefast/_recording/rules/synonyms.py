"""Torch's other names for the functions that have rules."""

SYNONYMS = {
    "subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "negative": "neg",
    "__rtruediv__": "__rdiv__", "__pow__": "pow", "__ipow__": "pow", "__mod__": "remainder",
    "__imod__": "remainder", "__floordiv__": "floor_divide", "__ifloordiv__": "floor_divide",
    "absolute": "abs", "expit": "sigmoid", "clip": "clamp", "fix": "trunc", "sgn": "sign",
    "__eq__": "eq", "__ne__": "ne", "not_equal": "ne", "less": "lt", "less_equal": "le",
    "greater": "gt", "greater_equal": "ge", "mm": "matmul", "bmm": "matmul", "mv": "matmul",
    "dot": "matmul", "__matmul__": "matmul",
}  # fmt: skip
# What these mean where their result is boolean.
SYNONYMS_FOR_BOOLEANS = {
    **{
        spelling.format(op): f"logical_{op}"
        for op in ("and", "or", "xor")
        for spelling in ("__{}__", "__i{}__", "__r{}__", "bitwise_{}")
    },
    "__invert__": "logical_not",
    "bitwise_not": "logical_not",
    "mul": "logical_and",
    "add": "logical_or",
}
