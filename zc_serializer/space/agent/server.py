"""An executor's agent: it leases chunks to its workers, fetches for them, and serves the others."""

import json
import os
import socket
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from zc_serializer import fallback
from zc_serializer.space import map_outputs, route
from zc_serializer.space.agent.copies import Copies
from zc_serializer.space.agent.membership import Membership
from zc_serializer.space.agent.store import Store
from zc_serializer.space.agent.transport import Ranges, Service
from zc_serializer.space.channel import MESSAGE_BYTES, QUEUE_SECONDS, Unavailable
from zc_serializer.space.executor_dirs import ExecutorDirs
from zc_serializer.space.plan import AgentConfig
from zc_serializer.space.rpc import target
from zc_serializer.space.table import Chunk, Owner

Answer = tuple[Any, int]  # for the worker: a value, and a descriptor to hand over or -1


class Agent:
    """`jvm` is the executor's command line, which has the addresses that Spark uses."""

    def __init__(
        self, config: AgentConfig, dirs: ExecutorDirs, jvm: Sequence[str], supervisor: int
    ) -> None:
        self._config, self._dirs = config, dirs
        for directory in dirs.chunk_dirs:
            with suppress(OSError):  # a lease tries again, and gives the reason
                dirs.make_chunk_dir(directory)
        self._membership = membership = Membership(config, dirs, supervisor)
        self._peers = membership.peers
        self._store = Store(
            dirs, config.plan.chunk_size, membership.release, membership.ask_for_collection
        )
        self._copies = Copies(dirs.chunk_dirs)
        self._finished = threading.Event()
        self._owner = Owner(dirs.member, "", 0) if config.plan.local else self._listen(jvm)

    def serve(self, listener: socket.socket) -> None:
        _vital(lambda: self._membership.beat_forever(self._owner, self._copies.held))
        _vital(self._sweep_forever)
        while True:
            connection, _ = listener.accept()
            threading.Thread(target=self._answer, args=[connection], daemon=True).start()

    def _listen(self, jvm: Sequence[str]) -> Owner:
        options = dict(pairwise(jvm))
        host = options["--hostname"]
        # Handles name the port, so a restarted agent tries its predecessor's first.
        record, ports = Path(self._dirs.path, "port"), list(self._config.ports)
        with suppress(OSError, ValueError):
            ports.insert(0, int(record.read_text()))
        self._server = Service(self._dirs, self._greeted).server(self._config.secret)
        if port := self._server.start(options.get("--bind-address", host), ports):
            with suppress(OSError):
                record.write_text(str(port))
        return Owner(self._dirs.member, host, port)

    def _greeted(self) -> None:
        if not self._peers.neighbours:  # probe the first other agent now, not at the next heartbeat
            self._membership.wake()

    def _sweep_forever(self) -> None:
        while True:
            self._finished.clear()
            if self._finished.wait(self._store.sweep()):
                time.sleep(0.01)

    def _answer(self, connection: socket.socket) -> None:
        with connection, suppress(ConnectionError):
            if not (message := connection.recv(MESSAGE_BYTES)):
                return
            try:
                verb, arguments = json.loads(message)
                value, fd = getattr(self, f"on_{verb}")(**arguments)
                reply = "", value
            except Unavailable as error:
                reply, fd = (fallback.pack(error.reason), None), -1
            except Exception as error:
                traceback.print_exc()
                reason = f"The agent failed with {type(error).__name__}."
                reply, fd = (fallback.pack(reason), None), -1
            if fd < 0:
                connection.send(json.dumps(reply).encode())
                return
            try:
                socket.send_fds(connection, [json.dumps(reply).encode()], [fd])
            finally:
                os.close(fd)

    def on_view(self) -> Answer:
        if self._owner.host and not self._owner.port:
            return route.View(route.NO_PORT).pack(), -1
        return self._membership.view().pack(), -1

    def on_describe(self) -> Answer:
        reached, unreachable = self._peers.addresses()
        address = target(self._owner.host, self._owner.port) if self._owner.host else ""
        report = {"address": address, "reached": reached, "unreachable": unreachable}
        return {**report, "problem": self._store.problem()}, -1

    def on_lease(self, attempt: int, least: int) -> Answer:
        chunk = self._membership.acquire(attempt)
        try:
            fd, capacity = self._store.lease(chunk, least)
        except Unavailable:
            self._membership.release([chunk])
            raise
        return (self._owner, chunk, capacity), fd

    def on_finish(self, lengths: Sequence[tuple[Sequence[int], int]]) -> Answer:
        self._finished.set()
        for chunk, length in lengths:
            self._store.trim(Chunk(*chunk), length)
        return None, -1

    def on_locate(self, owner: Sequence[Any]) -> Answer:
        return self._peers.locate(Owner(*owner)).chunk_dirs, -1

    def on_fetch(self, owner: Sequence[Any], ranges: Ranges) -> Answer:
        def fill(fd: int) -> None:
            self._peers.persist(Owner(*owner), lambda peer: peer.read(ranges, fd, QUEUE_SECONDS))

        return None, self._copies.make({Chunk(*chunk) for chunk, _, _ in ranges}, fill)

    def on_lose(self, owner: Sequence[Any], attempt: int) -> Answer:
        """Deletes a map's shuffle files, or asks their owner to, through the driver if need be."""
        loser = Owner(*owner)
        if (neighbour := self._peers.neighbours.get(loser.member)) and neighbour.local_dirs:
            map_outputs.discard(neighbour.local_dirs, {attempt})
        else:
            try:
                self._peers.get(loser).discard(attempt)
            except Unavailable:
                self._membership.relay_loss(loser, attempt)
        return None, -1


def _vital(loop: Callable[[], None]) -> None:
    """Runs a loop in a thread. If it ends the agent exits, and the supervisor restarts it."""

    def run() -> None:
        try:
            loop()
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    threading.Thread(target=run, daemon=True).start()
