"""Starts Spark's JVM with its log out of sight, and boils Spark's errors down to a line."""

import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from _spark_plugin.host.context import start_jvm
from spark_itask.cli.requirements import Refusal

_CAUSE = re.compile(r"\b(\w*(?:Error|Exception))(?:: (.+)|$)", re.MULTILINE)
# These say more than their innermost causes, a bare errno and a bare EOFException.
_TELLING = re.compile(r"Cannot run program .*|Python worker exited unexpectedly \(crashed\)")


class Outcome(NamedTuple):
    seconds: float
    result: Any = None
    failure: str = ""


def start() -> None:
    """Raises Refusal with spark-submit's own complaint if the JVM does not come up."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        sys.stderr.flush()
        terminal = os.dup(2)
        os.dup2(log.fileno(), 2)  # the JVM inherits it
        try:
            start_jvm()
        except RuntimeError as error:
            log.seek(0)
            raise Refusal(f"Spark did not start: {cause(log.read() or str(error))}") from None
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)


def attempt(sc: Any, job: Callable[[], Any], patience: float) -> Outcome:
    """Times a job that may fail. A stock worker at its limit may also spin for ever."""
    from py4j.protocol import Py4JJavaError

    timer = threading.Timer(patience, sc.cancelAllJobs)
    start = time.perf_counter()
    timer.start()
    try:
        result = job()
        return Outcome(time.perf_counter() - start, result)
    except Py4JJavaError as error:
        seconds = time.perf_counter() - start
        why = f"no end after {seconds:.0f} s" if seconds >= patience else cause(str(error))
        return Outcome(seconds, failure=why)
    finally:
        timer.cancel()


def cause(trace: str) -> str:
    """The innermost error in a mix of Java's and Python's stack traces."""
    in_python = trace.partition("Traceback (most recent call last):")[2].partition("\tat ")[0]
    if not in_python and (telling := _TELLING.search(trace)):
        return telling[0]
    if found := _CAUSE.findall(in_python or trace):
        name, message = (part.strip() for part in found[-1])
        if name in ("Error", "SparkException") or not message:
            return str(message or name)
        return f"{name}: {message}"
    return trace.strip().rpartition("\n")[2]
