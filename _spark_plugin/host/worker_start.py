"""Removes three delays between one task of a worker and the next.

- The JVM sends a task in several writes, with Nagle's algorithm on. So the second waits until the
  worker acknowledges the first, which Linux puts off for 40 ms.
- The daemon runs a full collection after each task, over PySpark's own modules too.
- On PySpark 3.5, every task's `importlib.invalidate_caches()` reads the directory of pyspark.zip
  again, once for each package in it.

The driver switches this on through the workers' environment, which the start-up hook reads in
their daemon.
"""

import os
import socket
import sys
import zipimport
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from typing import Any

from _spark_plugin import collector
from _spark_plugin.host import text_lines
from _spark_plugin.host.features import Feature, around, module
from _spark_plugin.settings import Settings

VARIABLE = "SPARK_ITASK_WORKER_START"  # the start-up hook knows this name too
SHORT_WAITS = Feature(
    "shorter waits between tasks",
    "workers wait between tasks as on stock",
    {"daemon:worker": "sock", "serializers:UTF8Deserializer": ""},
)


def request(settings: Settings, environment: MutableMapping[str, str]) -> None:
    """On the driver, with `sc.environment`. An executor without the package takes no notice."""
    wanted = {"imports": settings.cache_zip_imports, "text": settings.fast_text_lines}
    environment[VARIABLE] = ",".join(["sockets", *filter(wanted.get, wanted)])
    if not settings.tune_gc:
        environment[collector.VARIABLE] = "0"


def serve_daemon() -> None:
    """At start-up, when the daemon's own module has not run yet."""
    os.register_at_fork(after_in_child=_adopt_worker)


def _adopt_worker() -> None:
    daemon: Any = sys.modules.get("__main__")
    if getattr(getattr(daemon, "__spec__", None), "name", None) == "pyspark.daemon":
        adopt()


def adopt() -> None:
    """In a worker that has run no task."""
    if SHORT_WAITS.is_on or not SHORT_WAITS.install({"daemon:worker": around(_without_waits)}):
        return
    wanted = os.environ.get(VARIABLE, "").split(",")
    collector.freeze()
    if "imports" in wanted:
        reread_only_changed_archives()
    if "text" in wanted:
        text_lines.speed_up(module("serializers").UTF8Deserializer)


def _without_waits(run_task: Callable[..., Any], connection: Any, *args: Any) -> Any:
    """Runs one task on a connection to the JVM."""
    # Linux forgets QUICKACK whenever the worker answers. A Unix socket has neither option.
    with suppress(OSError, AttributeError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
    return run_task(connection, *args)


def reread_only_changed_archives() -> None:
    """Has `invalidate_caches` read a zip file again only if it is new, replaced or modified."""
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
