"""Sees to it that workers have the driver's version of this distribution."""

import os
import sys
from collections.abc import Callable
from typing import Any

VERSION = "0.1.0"


def lend_python(sc: Any) -> None:
    """Local workers default to the `python3` on PATH, which is not an inactive environment's."""
    chosen = "PYSPARK_PYTHON" in os.environ or sc.pythonExec != "python3"
    if sc.master.startswith("local") and not chosen:
        sc.pythonExec = sys.executable


def _checker() -> Callable[[str], None]:
    # Nested, so that cloudpickle sends it by value: it must run where the package is missing.
    def check(wanted: str) -> None:
        import socket
        import sys

        try:
            from zc_serializer.requirement import VERSION as installed
        except ImportError:
            installed = ""
        if installed != wanted:
            has = f"has spark-itask {installed}" if installed else "does not have spark-itask"
            raise ImportError(
                f"The executor on {socket.gethostname()} {has}, and the driver uses {wanted}. "
                f"Install spark-itask {wanted} for {sys.executable} on every executor, or ship "
                "a packed environment with --archives."
            ) from None

    return check


class _Check:
    def __reduce__(self) -> tuple[Any, ...]:
        return _checker(), (VERSION,)


def guarded(rebuild: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
    """A `__reduce__` value for `rebuild(*args)` that checks the executor's install first.

    Nothing of ours is imported before the check, so a missing package gets its message.
    It needs cloudpickle, which is what Spark sends functions with.
    """
    return (lambda checked, rebuild, args: rebuild(*args)), (_Check(), rebuild, args)
