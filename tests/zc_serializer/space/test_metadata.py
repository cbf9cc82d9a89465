import pytest
from hypothesis import given
from hypothesis import strategies as st

from zc_serializer.space.channel import Unavailable
from zc_serializer.space.driver.metadata import EXPIRY_SECONDS, PROBES, Metadata


class Server(Metadata):
    def __init__(self, members, chunks=8):
        self.now, self.events = 1.0, []
        super().__init__(lambda *event: self.events.append(event), chunks, lambda: self.now)
        for member in members:
            self.beat(member)

    def beat(self, member, process=1, **report):
        return self.register(member, f"host{member}", 7000, process, **report)

    def warned(self):
        return [detail for event, detail in self.events if event == "blocked"]


@given(st.lists(st.tuples(st.sampled_from([1, 2]), st.none() | st.integers(0, 100))))
def test_no_chunk_is_handed_out_twice(steps):
    """Whoever releases whatever, however late and however often."""
    server, held, ever = Server([1, 2]), {}, []
    for member, released in steps:
        if released is not None and ever:
            chunk = ever[released % len(ever)]
            server.release(member, [chunk])
            if held.get(chunk) == member:
                del held[chunk]
        elif len(held) == 8:
            with pytest.raises(Unavailable, match="used up"):
                server.acquire(member)
        else:
            chunk = server.acquire(member)
            assert chunk not in ever and chunk[0] == min({*range(8)} - {n for n, _ in held})
            held[chunk] = member
            ever.append(chunk)


def test_copies_come_and_go_without_freeing_the_chunk():
    server = Server([1, 2, 3])
    chunk = server.acquire(1)
    assert server.get_remote(2, [chunk], owner=1) == {
        "holders": [1],
        "owner": (1, "host1", 7000, 1),
    }
    assert server.get_remote(3, [chunk])["holders"] == [2]
    server.release(2, [chunk])
    assert server.get_remote(3, [chunk])["holders"] == [1]
    server.release(1, [chunk])
    assert server.get_remote(3, [chunk])["holders"] == [0]


def test_a_silent_members_chunks_come_back():
    server = Server([1], chunks=1)
    server.acquire(1)
    server.now += EXPIRY_SECONDS + 1
    assert server.beat(2)["members"] == 1
    assert server.acquire(2)[0] == 0
    with pytest.raises(Unavailable, match="not registered"):
        server.acquire(1)


def test_every_member_is_probed_by_a_few_and_beats_slow_down_with_their_number():
    members = range(1, 1001)
    server = Server(members)
    assigned = {member: [peer[0] for peer in server.beat(member)["peers"]] for member in members}
    assert {len(peers) for peers in assigned.values()} == {PROBES}
    assert not server.beat(1)["verified"]
    for member in members:
        news = server.beat(member, reached=assigned[member])
    assert news["verified"] and news["interval"] == 10


@pytest.mark.parametrize("fate", ["blocked", "dead", "restarted"])
def test_only_a_live_agent_that_stays_unreachable_is_a_blocked_port(fate):
    server = Server([1, 2])
    for second in range(8):
        server.now += 1
        news = server.beat(1, unreachable=[] if fate == "restarted" and second > 1 else [2])
        if fate != "dead":
            server.beat(2, process=2 if fate == "restarted" else 1)
    assert news["blocked"] == bool(server.warned()) == (fate == "blocked")
    assert news["gone"] == [2] * (fate == "dead")


def test_word_of_a_loss_is_repeated_until_the_owner_has_acted():
    server = Server([1, 2])
    assert server.release(1, lost=(2, 55))
    assert server.beat(2)["discard"] == server.beat(2)["discard"] == [55]
    assert server.beat(2, discarded=[55])["discard"] == []
