"""A worker's side of requeuing its task on local[N], where Spark never retries one.

The driver kills the attempt instead: Spark queues a killed attempt again, and counts no failure.
`requeue_server` is the driver's side. On any other master it does not run, and this does nothing.

Each message is a line of JSON: the attempt's id, what the worker wants, and a text for the driver.
"""

import json
import os
import re
import socket
from contextlib import suppress
from typing import Any

from _spark_plugin.local_dirs import socket_address

MOST_ATTEMPTS = 8
WATCH, DONE, NOW = "watch", "done", "now"
_PATIENCE = 60


class Requeue:
    """For one attempt. A barrier task is never requeued, nor one that has had all its attempts."""

    def __init__(self, context: Any, barrier: bool) -> None:
        self._attempt, self._pid = context.taskAttemptId(), os.getpid()
        self._connection = None if barrier else _connect()
        self.is_local = self._connection is not None
        """Whether the master is local[N], where only the plugin can retry the task."""
        if context.attemptNumber() + 1 >= MOST_ATTEMPTS:
            self.close()

    def on_death(self, text: str, jvm: int) -> None:
        """Has the task requeued if this worker dies before `close`.

        `jvm` is its socket to the JVM. The driver holds that open, so the JVM does not notice the
        death before the attempt is marked as killed.
        """
        self._send(WATCH, text, jvm)

    def now(self, text: str) -> None:
        """Asks for a requeue, and waits until the driver has killed this attempt."""
        if self._send(NOW, text) and self._connection:
            with suppress(OSError):
                self._connection.recv(1)
        self.close()

    def close(self) -> None:
        if self._send(DONE, "") and self._connection:
            self._connection.close()
        self._connection = None

    def _send(self, wish: str, text: str, *files: int) -> bool:
        if self._connection is None or os.getpid() != self._pid:
            return False
        line = json.dumps([self._attempt, wish, text]).encode() + b"\n"
        try:
            line = line[socket.send_fds(self._connection, [line], files) :]
            if line:
                self._connection.sendall(line)
        except OSError:
            return False
        return True


def place() -> tuple[str, str]:
    """The directory and the name of the driver's socket. Raises OSError.

    On a local master, the driver and its workers share the directory of SparkFiles. Its parent is
    private to the user.
    """
    from pyspark import SparkFiles

    if found := re.match(r"(.*)/userFiles-([^/]+)", SparkFiles.getRootDirectory()):
        return found[1], f"requeue-{found[2]}"
    raise FileNotFoundError("This is not a local master.")


def _connect() -> socket.socket | None:
    connection = None
    try:
        with socket_address(*place()) as address:
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(_PATIENCE)
            connection.connect(address)
    except OSError:
        if connection:
            connection.close()
        return None
    return connection
