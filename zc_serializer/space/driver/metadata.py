"""The metadata server's state: allocation bitmap, chunk mapping table and member table.

No right answer depends on it. A handle names its owner, and a writer without it goes inline.
"""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from zc_serializer.fallback import Code
from zc_serializer.space.channel import Unavailable

CHUNKS = 1 << 20
PROBES = 3  # each member tries the ports of the next few, so probes grow with n and not n squared
BEATS_A_SECOND = 100  # from all members together
EXPIRY_SECONDS = 600


class Bitmap:
    """Hands out the lowest free number."""

    def __init__(self, size: int) -> None:
        self._used = bytearray(size)
        self._lowest = 0

    def take(self) -> int | None:
        number = self._used.find(0, self._lowest)
        if number < 0:
            return None
        self._used[number], self._lowest = 1, number + 1
        return number

    def free(self, number: int) -> None:
        self._used[number], self._lowest = 0, min(self._lowest, number)


@dataclass(slots=True)
class Mapping:
    owner: int
    generation: int
    copies: int = 0  # a bit for each member that holds a copy of some of the chunk


@dataclass(slots=True)
class Member:
    ordinal: int
    host: str = ""
    port: int = 0
    process: int = 0  # changes when the agent is restarted
    seen: float = 0
    due: float = 0  # presumed dead after this
    reached: bool = False
    unreachable: set[int] = field(default_factory=set)
    clear: float = 0  # its last heartbeat at which no member reported it unreachable
    discards: set[int] = field(default_factory=set)  # map attempts that others have lost


class Metadata:
    """The four RPCs. `notify(event, detail)` passes what is of interest on to the driver."""

    def __init__(
        self,
        notify: Callable[[str, Any], None],
        chunks: int = CHUNKS,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._notify, self._clock = notify, clock
        self._lock = threading.Lock()
        self._bitmap = Bitmap(chunks)
        self._mappings: dict[int, Mapping] = {}
        self._members: dict[int, Member] = {}
        self._live: list[int] = []
        self._unreached: set[int] = set()
        self._complainers: set[int] = set()
        self._generation = self._ordinals = 0
        self._reviewed = clock()

    def register(
        self,
        member: int,
        host: str,
        port: int,
        process: int,
        supervisor: int = 0,
        reached: Sequence[int] = (),
        unreachable: Sequence[int] = (),
        discarded: Sequence[int] = (),
        crowded: bool = False,
    ) -> dict[str, Any]:
        """Adds a member, and is also its heartbeat. Returns the state of the cluster."""
        with self._lock:
            now = self._clock()
            self._review(now)
            if member not in self._members:
                self._members[member] = Member(self._ordinals)
                self._ordinals += 1
            entry = self._members[member]
            if entry.process != process:
                entry.host, entry.port, entry.process = host, port, process
                entry.reached, entry.clear = False, now
                self._notify("supervisor", supervisor)
            if not entry.due:
                self._live.append(member)
            interval = max(1.0, len(self._live) / BEATS_A_SECOND)
            entry.seen, entry.due = now, now + 3 * interval + 2
            entry.discards.difference_update(discarded)
            if crowded:
                self._notify("collect", None)
            blocked = self._take_probes(member, reached, unreachable)
            # An agent that is unreachable but still sends heartbeats is blocked, and not dead.
            if member not in blocked:
                entry.clear = now
            elif now - entry.clear > 2 * interval + 1:
                self._notify("blocked", [host, port])
            after = self._live.index(member) + 1
            count = len(self._live)
            peers = [self._live[(after + i) % count] for i in range(min(PROBES, count - 1))]
            return {
                "interval": interval,
                "members": count,
                "verified": not self._unreached,
                "blocked": bool(blocked),
                "one_host": all(self._members[other].host == host for other in self._live),
                "peers": [self._address(peer) for peer in peers],
                "gone": [peer for peer in unreachable if peer not in blocked],
                "discard": sorted(entry.discards),
            }

    def acquire(self, member: int) -> tuple[int, int]:
        """A chunk's number and generation."""
        with self._lock:
            self._member(member)
            number = self._bitmap.take()
            if number is None:
                self._notify("collect", None)
                raise Unavailable(
                    Code.SPACE_USED_UP.because(
                        "The exchange space is used up; drop RDDs that are done with."
                    )
                )
            self._generation = (self._generation + 1) % 2**32
            self._mappings[number] = Mapping(member, self._generation)
            return number, self._generation

    def get_remote(
        self, member: int, chunks: Sequence[tuple[int, int]] = (), owner: int | None = None
    ) -> dict[str, Any]:
        """Notes that the member copies from these chunks, and says where `owner` listens now.

        `holders` has, for each chunk, how many members hold copies: none if it was released.
        """
        with self._lock:
            bit, holders = 1 << self._member(member).ordinal, []
            for number, generation in chunks:
                if mapping := self._mapping(number, generation):
                    mapping.copies |= bit
                holders.append(mapping.copies.bit_count() if mapping else 0)
            return {"holders": holders, "owner": owner in self._members and self._address(owner)}

    def release(
        self,
        member: int,
        chunks: Sequence[tuple[int, int]] = (),
        lost: tuple[int, int] | None = None,
    ) -> bool:
        """Frees the chunks that the member owns, and forgets its copies of the others.

        `lost` is an owner that the member cannot reach and a map attempt that it must discard.
        The answer is whether that owner is alive to hear of it.
        """
        with self._lock:
            bit = 1 << self._member(member).ordinal
            for number, generation in chunks:
                if mapping := self._mapping(number, generation):
                    mapping.copies &= ~bit
                    if mapping.owner == member:
                        self._free(number)
            if lost and (owner := self._members.get(lost[0])):
                owner.discards.add(lost[1])
                return self._clock() < owner.due
            return False

    def _member(self, member: int) -> Member:
        if member not in self._members:
            raise Unavailable(
                Code.STARTING.because("This executor's agent has not registered yet.")
            )
        return self._members[member]

    def _mapping(self, number: int, generation: int) -> Mapping | None:
        mapping = self._mappings.get(number)
        return mapping if mapping and mapping.generation == generation else None

    def _address(self, member: int) -> tuple[int, str, int, int]:
        entry = self._members[member]
        return member, entry.host, entry.port, entry.process

    def _free(self, number: int) -> None:
        del self._mappings[number]
        self._bitmap.free(number)

    def _take_probes(
        self, member: int, reached: Sequence[int], unreachable: Sequence[int]
    ) -> set[int]:
        """The live members that someone cannot reach."""
        entry = self._members[member]
        for peer in self._members.keys() & reached:
            self._members[peer].reached = True
            self._unreached.discard(peer)
        if not entry.reached:
            self._unreached.add(member)
        entry.unreachable = set(unreachable)
        (self._complainers.add if unreachable else self._complainers.discard)(member)
        named = set().union(*(self._members[other].unreachable for other in self._complainers))
        return {peer for peer in named if peer in self._members and self._members[peer].due}

    def _review(self, now: float) -> None:
        """Drops silent members from the live ones, and much later takes back their chunks."""
        if now - self._reviewed < 1:
            return
        self._reviewed = now
        expired = 0  # a bit for each
        for member, entry in list(self._members.items()):
            if 0 < entry.due < now:
                entry.due = 0
                self._live.remove(member)
                self._unreached.discard(member)
                self._complainers.discard(member)
            if now - entry.seen > EXPIRY_SECONDS:
                del self._members[member]
                expired |= 1 << entry.ordinal
        for number, mapping in list(self._mappings.items()) if expired else ():
            mapping.copies &= ~expired
            if mapping.owner not in self._members:
                self._free(number)
