"""How the benchmarks compare answers."""

import math
from collections.abc import Iterable
from typing import Any


def digest(frame: Any) -> tuple[int, ...]:
    """A DataFrame's count and the sum of its rows' hashes, computed in the engine."""
    from pyspark.sql import functions as F

    # Sail hashes no arrays.
    columns = [
        F.array_join(name, "|") if kind == "array<string>" else name for name, kind in frame.dtypes
    ]
    return tuple(frame.select(F.count("*"), F.sum(F.hash(*columns).cast("long"))).first())


def totals(rows: Iterable[Iterable[int]]) -> tuple[int, ...]:
    """The sum of each column."""
    return tuple(map(sum, zip(*rows, strict=True)))


def check(got: Any, expected: Any, who: str) -> None:
    """Floats may differ in their last digits, which depend on the order of a sum."""
    if not _close(got, expected):
        raise AssertionError(f"{who} gave {got!r:.300}, and should give {expected!r:.300}")


def _close(got: Any, expected: Any) -> bool:
    if isinstance(got, list | tuple) and isinstance(expected, list | tuple):
        return len(got) == len(expected) and all(map(_close, got, expected))
    if isinstance(got, float):
        return expected is not None and math.isclose(got, expected, rel_tol=1e-9)
    return bool(got == expected)
