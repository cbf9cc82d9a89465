"""What an agent knows of the other agents, and how long it goes on trying one."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from zc_serializer.space.agent.transport import PROBE_SECONDS, Neighbour, Peer
from zc_serializer.space.channel import Unavailable
from zc_serializer.space.plan import AgentConfig
from zc_serializer.space.rpc import Unreachable, target
from zc_serializer.space.table import Owner

T = TypeVar("T")


class Peers:
    """`find(member)` asks where a member listens now. No lock: racing threads get equal answers."""

    def __init__(self, config: AgentConfig, find: Callable[[int], Owner | None]) -> None:
        self._secret, self._find = config.secret, find
        self._patience, self._share = config.plan.patience, config.plan.share
        self._peers: dict[int, Peer] = {}
        self._probed: dict[int, int] = {}  # the process that answered for each member
        self._next_sample, self._sample_pause = 0.0, 0.25
        self.neighbours: dict[int, Neighbour] = {}
        self.unreachable: set[int] = set()
        self.speed = 0.0

    def get(self, owner: Owner) -> Peer:
        """At the newest address known, which may not be the one in an old handle."""
        return self._peers.get(owner.member) or self._move(owner)

    def addresses(self) -> tuple[list[str], list[str]]:
        """Of those that answered when last tried, and of those that did not."""
        owners = [peer.owner for peer in list(self._peers.values())]
        failed = [target(o.host, o.port) for o in owners if o.member in self.unreachable]
        tried = [target(o.host, o.port) for o in owners if o.member in self.neighbours]
        return [address for address in tried if address not in failed], failed

    def locate(self, owner: Owner) -> Neighbour:
        if owner.member not in self.neighbours:
            found = self.persist(owner, lambda peer: peer.hello(self._patience, self._share))
            self.neighbours[owner.member] = found
        return self.neighbours[owner.member]

    def persist(self, owner: Owner, action: Callable[[Peer], T]) -> T:
        """Backs off and tries again while the owner may only be restarting."""
        deadline, pause = math.inf, 0.05
        while True:
            peer = self.get(owner)
            try:
                return action(peer)
            except Unreachable as error:
                # From the first failure, since the request may have waited long in a queue.
                deadline = min(deadline, time.monotonic() + self._patience)
                if time.monotonic() + pause > deadline:
                    self.unreachable.add(owner.member)
                    # Its connection may be one that a firewall has silenced for good.
                    self._peers[owner.member] = Peer(peer.owner, self._secret, self._patience)
                    address = target(peer.owner.host, peer.owner.port)
                    raise Unreachable(f"its agent at {address} does not answer ({error})") from None
            time.sleep(pause)
            pause = min(2 * pause, 1.0)
            if moved := self._find(owner.member):
                self._move(moved)

    def probe(self, assigned: Iterable[Sequence[Any]]) -> list[int]:
        """Tries the assigned members that are new, and a few that failed. Returns who answered."""
        due: dict[int, int] = dict.fromkeys(list(self.unreachable)[:8], 0)
        for member, host, port, process in assigned:
            if self._probed.get(member) != process:
                self._move(Owner(member, host, port))
                due[member] = process
        if not due:
            return []
        with ThreadPoolExecutor(len(due)) as pool:
            answered = list(pool.map(self._probe, due, due.values()))
        return [member for member, reached in zip(due, answered, strict=True) if reached]

    def forget(self, members: Iterable[int]) -> None:
        """These members are dead, so failing to reach them is no sign of a firewall."""
        for member in members:
            self.unreachable.discard(member)
            self._probed.pop(member, None)

    def sample(self, enough: float) -> None:
        """Measures the link until it proves fast: a busy machine only makes it seem slow."""
        if self.speed >= enough or time.monotonic() < self._next_sample:
            return
        for member, neighbour in list(self.neighbours.items()):
            if not neighbour.chunk_dirs and member not in self.unreachable:
                self._next_sample = time.monotonic() + self._sample_pause
                self._sample_pause *= 2
                with suppress(Unavailable):
                    self.speed = max(self.speed, self._peers[member].speed())
                return

    def _probe(self, member: int, process: int) -> bool:
        try:
            self.neighbours[member] = self._peers[member].hello(PROBE_SECONDS, self._share)
        except Unavailable:
            self.unreachable.add(member)
            return False
        self.unreachable.discard(member)
        self._probed[member] = process
        return True

    def _move(self, owner: Owner) -> Peer:
        peer = self._peers.get(owner.member)
        if peer is None or peer.owner != owner:
            peer = self._peers[owner.member] = Peer(owner, self._secret, self._patience)
        return peer
