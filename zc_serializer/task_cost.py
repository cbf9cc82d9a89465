"""Takes the waiting out of the gap between two tasks of a worker.

- The JVM sends a task in several writes, with Nagle's algorithm on. So the second waits until the
  worker acknowledges the first, which Linux puts off for 40 ms.
- The daemon runs a full collection after each task, over PySpark's own modules too.
- On PySpark 3.5, every task's `importlib.invalidate_caches()` reads the directory of pyspark.zip
  again, once for each package in it.

The driver asks through the workers' environment, and the start-up hook answers in their daemon.
"""

import gc
import os
import socket
import sys
import zipimport
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from typing import Any

from zc_serializer import settings, text_lines

VARIABLE = "SPARK_ZC_QUICK_TASKS"
SWITCHES = {
    "spark.itask.tuneGc": "SPARK_ITASK_TUNE_GC",
    "spark.itask.cacheZipImports": "SPARK_ITASK_CACHE_ZIP_IMPORTS",
    "spark.itask.fastTextLines": "SPARK_ITASK_FAST_TEXT_LINES",
}
"""Each setting, and the variable that is 0 in the workers' environment if it is false."""


def request(conf: Mapping[str, str], environment: MutableMapping[str, str]) -> None:
    """On the driver, with `sc.environment`. An executor without the package takes no notice."""
    environment[VARIABLE] = "1"
    for setting, variable in SWITCHES.items():
        if not settings.flag(conf, setting, True):
            environment[variable] = "0"


def serve_daemon() -> None:
    """At start-up, when the daemon's own module has not run yet."""
    os.register_at_fork(after_in_child=_adopt_worker)


def _adopt_worker() -> None:
    daemon: Any = sys.modules.get("__main__")
    if getattr(getattr(daemon, "__spec__", None), "name", None) != "pyspark.daemon":
        return
    run_task = getattr(daemon, "worker", None)
    if run_task is not None and run_task.__module__ != __name__:
        daemon.worker = without_waits(run_task)
        tune_gc, cache_imports, fast_text = (os.environ.get(v) != "0" for v in SWITCHES.values())
        if tune_gc:
            gc.freeze()  # only now, before any task, so it hides nothing of the user's
        if cache_imports:
            reread_only_changed_archives()
        if fast_text:
            text_lines.speed_up(getattr(daemon, "UTF8Deserializer", None))


def without_waits(run_task: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the daemon's function that runs one task on a connection to the JVM."""

    def run(connection: Any, *args: Any, **kwargs: Any) -> Any:
        # Linux forgets QUICKACK whenever the worker answers. A Unix socket has neither option.
        with suppress(OSError, AttributeError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return run_task(connection, *args, **kwargs)

    return run


def reread_only_changed_archives() -> None:
    """An archive that is new, replaced or written to is still read again."""
    if sys.version_info >= (3, 13):  # which reads an archive only when an import needs it
        return
    importers: Any = zipimport.zipimporter
    reread = importers.invalidate_caches
    directories = zipimport._zip_directory_cache  # type: ignore[attr-defined]
    known: dict[str, tuple[tuple[int, ...], Any]] = {}

    def invalidate_caches(importer: Any) -> None:
        stamp: tuple[int, ...] = ()
        with suppress(OSError):
            status = os.stat(importer.archive)
            stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        seen, files = known.get(importer.archive, ((), None))
        if stamp and seen == stamp and files:
            importer._files = directories[importer.archive] = files
        else:
            reread(importer)
            known[importer.archive] = stamp, directories.get(importer.archive)

    importers.invalidate_caches = invalidate_caches
