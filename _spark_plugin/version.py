"""Sees to it that workers have the driver's version of this distribution."""

import os
import sys
from collections.abc import Callable
from typing import Any

VERSION = "0.4.0"


def use_drivers_python(sc: Any) -> None:
    """Local workers default to `python3` on PATH, which lacks us if the venv is not activated."""
    chosen = "PYSPARK_PYTHON" in os.environ or sc.pythonExec != "python3"
    if sc.master.startswith("local") and not chosen:
        sc.pythonExec = sys.executable


class _Check:
    def __reduce__(self) -> tuple[Any, ...]:
        # Nested, so that cloudpickle sends it by value: it must run where the package is missing.
        def check(wanted: str) -> None:
            import socket
            import sys

            try:
                from _spark_plugin.version import VERSION as installed
            except ImportError:
                installed = ""
            if installed != wanted:
                has = f"has spark-itask {installed}" if installed else "does not have spark-itask"
                raise ImportError(
                    f"The executor on {socket.gethostname()} {has}, and the driver uses {wanted}. "
                    f"Install spark-itask {wanted} for {sys.executable} on every executor, or ship "
                    "a packed environment with --archives."
                ) from None

        return check, (VERSION,)


def with_version_check(rebuild: Callable[..., Any], *args: Any, after: Any = ()) -> tuple[Any, ...]:
    """A `__reduce__` value for `rebuild(*args)` that checks the executor's install first.

    Nothing of ours is imported before the check, so a missing package gets its message. `after` is
    unpickled next, for its effect. It needs cloudpickle, which is what Spark sends functions with.
    """
    return (lambda checked, after, rebuild, args: rebuild(*args)), (_Check(), after, rebuild, args)
