"""Compares answers that hold floats, whose last digits depend on the order of a sum."""

import math
from typing import Any


def check(got: Any, expected: Any, who: str) -> None:
    if not _close(got, expected):
        raise AssertionError(f"{who} gave {got!r:.300}, and should give {expected!r:.300}")


def _close(got: Any, expected: Any) -> bool:
    if isinstance(got, list | tuple) and isinstance(expected, list | tuple):
        return len(got) == len(expected) and all(map(_close, got, expected))
    if isinstance(got, float):
        return expected is not None and math.isclose(got, expected, rel_tol=1e-9)
    return bool(got == expected)
