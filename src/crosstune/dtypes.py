"""The types that tensors are stored in, and the precisions that products are made in."""

HALVES = ("float16", "bfloat16")
# The largest relative error of one rounding.
ROUNDING = {"float32": 2**-24, "tf32": 2**-11, "float16": 2**-11, "bfloat16": 2**-8}
PRECISIONS = (*ROUNDING, "int8", "int4")
BYTES = {"uint8": (0, 255), "int8": (-128, 127)}  # The 8-bit types, and their ranges.
NUMERIC = frozenset(
    {"float32", "float64", "bool", *HALVES}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)


def itemsize(dtype: str) -> int:
    return 1 if dtype == "bool" else int(dtype.lstrip("abfilnotu")) // 8


def storage_of(precision: str) -> str:
    return precision if precision in HALVES else "float32"


def loaded_as(dtype: str) -> str:
    """The type that a kernel computes on an element in."""
    return "float32" if dtype in HALVES else dtype
