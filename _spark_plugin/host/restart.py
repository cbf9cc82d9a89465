"""Replaces a used worker with a fresh one, in the middle of taking a task.

Spark hands a retried task to any idle worker, which may hold the models of earlier jobs, and it
has no way to ask for a new one. So that worker executes Python again. It keeps its process id and
its connection, and reads again what the JVM has sent of the task.
"""

import functools
import gc
import io
import os
import pickle
import select
import signal
import socket
import sys
import tempfile
import traceback
import weakref
from contextlib import ExitStack, suppress
from typing import IO, Any, NoReturn

from _spark_plugin.host.features import CHECKED, Feature, module

VARIABLE = "SPARK_ITASK_RESTART"  # the start-up hook knows this name too
RESTART = Feature(
    "a fresh worker for a retry",
    "a retried task may run in a used worker",
    {
        "daemon:worker": "sock authenticated worker_main",
        "worker:main": "",
        "broadcast:Broadcast.__init__": "path _path",
        "broadcast:_broadcastRegistry": "",
    },
    versions=CHECKED,
)
# As they were before any task could change them.
_environment, _directory = dict(os.environ), os.getcwd()
_stream: Any = None
_received: list[bytes] = []
_broadcasts: dict[int, str | None] = {}
_unread = b""


def prepare() -> None:
    """From now on, keeps the bytes that start each task, for a restarted worker to read again."""
    if sys.platform == "linux" and sys.orig_argv[1:3] == ["-m", "pyspark.daemon"]:
        # Up to 4.1 the daemon imports the worker's main once, and later for each task.
        main = "daemon:worker_main" if hasattr(module("daemon"), "worker_main") else "worker:main"
        RESTART.install({main: _recording})


def _recording(stock: Any) -> Any:
    @functools.wraps(stock)
    def main(infile: Any, outfile: Any) -> Any:
        global _stream, _received, _broadcasts, _unread
        _broadcasts = _broadcast_paths()
        if _unread:
            infile, _unread = io.BufferedReader(_Resumed(_unread, infile)), b""
        else:
            _wait_for_task(infile)
        _stream, _received, read = infile, [], infile.read

        def recorded(size: int = -1) -> bytes:
            _received.append(read(size))
            return _received[-1]

        infile.read = recorded
        try:
            return stock(infile, outfile)
        finally:
            stop_recording()
            _stream, _received = None, []

    return main


def stop_recording() -> None:
    if _stream is not None:
        vars(_stream).pop("read", None)


def _broadcast_paths() -> dict[int, str | None]:
    """The JVM names each broadcast to a worker only once. An encrypted one has no path."""
    known = module("broadcast")._broadcastRegistry
    return {number: getattr(own, "_path", None) for number, own in known.items()}


def restart() -> None:
    """Call this before the task's functions are read. It returns only if it cannot restart."""
    if _stream is not None and all(_broadcast_paths().values()):
        with suppress(OSError):
            _execute(_stream, b"".join(_received) + _stream.peek())  # and what is buffered


def _wait_for_task(infile: Any) -> None:
    """Waits for the next task. Meanwhile the watchdog's signal restarts it, to free its memory."""
    before = signal.getsignal(signal.SIGURG)
    if before is not None:  # None is a native library's handler, which could not be put back
        signal.signal(signal.SIGURG, lambda *_: _execute(infile, b""))
        try:
            poll = select.poll()
            poll.register(infile, select.POLLIN)
            poll.poll()
        finally:
            signal.signal(signal.SIGURG, before)


def _execute(stream: Any, sent: bytes) -> None:
    if not all(_broadcasts.values()):
        return
    with suppress(OSError), tempfile.TemporaryFile() as state, ExitStack() as exits:

        def inherited(descriptor: int) -> int:
            exits.callback(os.close, descriptor)
            os.set_inheritable(descriptor, True)
            return descriptor

        connection = inherited(os.dup(stream.fileno()))
        # Opened now, since the JVM deletes the file of a broadcast that has been unpersisted.
        files = {n: inherited(os.open(str(path), os.O_RDONLY)) for n, path in _broadcasts.items()}
        pickle.dump((connection, sent, files, sys.argv), state)
        state.seek(0)
        os.chdir(_directory)
        # With nothing sent, the start-up hook waits on the connection before it imports PySpark.
        value = f"{inherited(os.dup(state.fileno()))},{'' if sent else connection}"
        os.execve(sys.executable, sys.orig_argv, {**_environment, VARIABLE: value})


def resume() -> NoReturn:
    """In the new Python, in place of the daemon: what the daemon's child does."""
    global _unread
    try:
        del _environment[VARIABLE]
        with open(int(os.environ.pop(VARIABLE).split(",")[0]), "rb") as state:
            descriptor, _unread, broadcasts, sys.argv[:] = pickle.load(state)
        connection = socket.socket(fileno=descriptor)
        connection.set_inheritable(False)
        broadcast, daemon = module("broadcast"), module("daemon")
        for number, file in broadcasts.items():
            os.set_inheritable(file, False)
            broadcast._broadcastRegistry[number] = broadcast.Broadcast(path=f"/proc/self/fd/{file}")
            weakref.finalize(broadcast._broadcastRegistry[number], os.close, file)
        prepare()
        while daemon.worker(connection, True) == 0:
            gc.collect()
        with suppress(OSError):
            while connection.recv(1024):  # closing with unread input would lose our last output
                pass
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


class _Resumed(io.RawIOBase):
    """The connection, after what was read from it before the restart."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._head.readinto(buffer) or self._rest.readinto1(buffer)  # type: ignore[attr-defined]
        return count
