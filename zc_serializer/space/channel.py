"""A worker's requests to its agent: one connection each, JSON both ways, perhaps a file back."""

import array
import json
import select
import socket
import time
from contextlib import suppress
from typing import Any

from zc_serializer import fallback
from zc_serializer.fallback import Code
from zc_serializer.space.executor_dirs import ExecutorDirs
from zc_serializer.space.route import NO_AGENT

MESSAGE_BYTES = 1 << 16
GROUP_BYTES, GROUP_EXTENTS = 4 << 20, 512  # the most that one request fetches
SLOWEST_LINK = 1 << 20  # bytes a second; a slower owner counts as unreachable
QUEUE_SECONDS = 480  # behind other reducers at a live owner; Spark gives a fetch 4 times 120 s
_FD = array.array("i").itemsize
_TRIES = 3


class Unavailable(Exception):
    """The exchange space cannot do this now. What it already holds is unharmed."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Request:
    """Is sent when it is made, so that the agent can work on it before `answer` is called."""

    def __init__(self, dirs: ExecutorDirs, verb: str, **arguments: Any) -> None:
        self._dirs = dirs
        self._message = json.dumps([verb, arguments]).encode()
        self._socket: socket.socket | None = None
        with suppress(OSError):
            self._send()

    def answer(self, timeout: float) -> tuple[Any, int]:
        """The agent's answer, and the descriptor that came with it or -1.

        If the agent dies first, the request goes to the one that the supervisor starts next.
        """
        for _ in range(_TRIES):
            try:
                connection = self._socket or self._send_when_there_is_room(timeout)
                connection.settimeout(timeout)
                data, files, flags, _ = connection.recvmsg(
                    MESSAGE_BYTES, socket.CMSG_LEN(_FD), socket.MSG_CMSG_CLOEXEC
                )
            except TimeoutError:
                break
            except OSError:
                continue
            finally:
                self.close()
            if flags & socket.MSG_CTRUNC:
                raise Unavailable(
                    Code.OPEN_FILES.because("The worker has too many open files; raise ulimit -n.")
                )
            if data:
                refusal, answer = json.loads(data)
                if refusal:
                    raise Unavailable(fallback.unpack(refusal))
                return answer, array.array("i", files[0][2])[0] if files else -1
        raise Unavailable(NO_AGENT)

    def is_answered(self) -> bool:
        """Whether `answer` would not have to wait for the agent that has this request."""
        if not self._socket:
            return True
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(0))

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    def _send_when_there_is_room(self, timeout: float) -> socket.socket:
        """The backlog may fill while the agent restarts."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                return self._send()
            time.sleep(0.05)
        raise TimeoutError

    def _send(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            connection.setblocking(False)  # a stuck agent's full backlog must not hold a task
            with self._dirs.socket_address() as address:
                connection.connect(address)
            connection.send(self._message, socket.MSG_NOSIGNAL)
        except OSError:
            connection.close()
            raise
        self._socket = connection
        return connection
