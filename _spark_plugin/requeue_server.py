"""The driver's side of `requeue`: a thread that kills the attempts which ask for it, or die."""

import json
import os
import re
import select
import socket
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

from _spark_plugin import spark_conf
from _spark_plugin.host import context
from _spark_plugin.local_dirs import socket_address
from _spark_plugin.requeue import DONE, NOW, place

REASON = "spark-itask requeues it on a fresh worker"
_LONGEST_KILL = 60_000  # milliseconds
_requeued: weakref.WeakKeyDictionary[Any, dict[int, str]] = weakref.WeakKeyDictionary()


def is_wanted(conf: dict[str, str]) -> bool:
    """Other masters retry by themselves, and spark.task.maxFailures=1 asks for no retry."""
    return (
        sys.platform == "linux"
        and re.fullmatch(r"local(\[(\d+|\*)\])?", conf.get("spark.master", "")) is not None
        and spark_conf.integer(conf, "spark.task.maxFailures", 4) > 1
    )


def start(sc: Any) -> None:
    """Starts the thread, once for each application. It ends when the application stops."""
    if sc in _requeued or not is_wanted(context.settings(sc)):
        return
    listener = socket.socket(socket.AF_UNIX)
    try:
        with socket_address(*place()) as address:
            listener.bind(address)
            os.chmod(address, 0o600)
    except OSError:  # workers cannot connect, so a failed task ends its job as on stock
        return listener.close()
    listener.listen(1024)
    listener.settimeout(0.5)
    _requeued[sc] = {}
    _in_thread(_accept, sc, listener)


def requeued(sc: Any) -> list[str]:
    """The last text of each attempt that has been requeued."""
    return list(_requeued.get(sc, {}).values())


def _in_thread(*call: Any) -> None:
    threading.Thread(target=call[0], args=call[1:], name="spark-itask requeue", daemon=True).start()


def _accept(sc: Any, listener: socket.socket) -> None:
    with listener:
        while not context.is_stopped(sc):
            with suppress(OSError, RuntimeError):  # a timeout, or no descriptor or thread is free
                _in_thread(_serve, sc, listener.accept()[0])


def _serve(sc: Any, worker: socket.socket) -> None:
    with worker, ExitStack() as exits, suppress(Exception):  # the application may have ended
        worker.settimeout(None)
        held: list[int] = []
        watched = None
        for attempt, wish, text in _messages(worker, held, exits):
            if wish == DONE:
                return
            if wish == NOW:
                _requeue(sc, attempt, text, worker.fileno())
                return worker.sendall(b"1")
            watched = attempt, text
        # The worker is dead. If the JVM had hung up first, the task no longer needed it.
        if watched and held and not _has_hung_up(held[0], 0):
            exits.callback(_shut_down, held[0])
            _requeue(sc, *watched, held[0])


def _messages(worker: socket.socket, files: list[int], exits: ExitStack) -> Iterator[Any]:
    rest = b""
    with suppress(ConnectionError):
        while (received := socket.recv_fds(worker, 1 << 16, 1))[0]:
            for file in received[1]:
                exits.callback(os.close, file)
                os.set_inheritable(file, False)
                files.append(file)
            *lines, rest = (rest + received[0]).split(b"\n")
            yield from map(json.loads, lines)


def _requeue(sc: Any, attempt: int, text: str, connection: int) -> None:
    """Returns when the attempt can no longer count as failed."""
    _requeued[sc].setdefault(attempt, text)
    if not context.kill_attempt(sc, attempt, REASON):
        _has_hung_up(connection, _LONGEST_KILL)  # Spark ends a killed attempt's worker within 4 s


def _has_hung_up(connection: int, milliseconds: int) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    return bool(poll.poll(milliseconds))


def _shut_down(file: int) -> None:
    """Closing would not do, since a process that the driver has forked may hold it too."""
    with suppress(OSError), socket.socket(fileno=os.dup(file)) as connection:
        connection.shutdown(socket.SHUT_RDWR)
