"""Compact records become the same objects by the short way as by the interpreter."""

import random
import sys

import pytest

from tests.zc_serializer.image.test_damage import ROUNDS, Harmless, mutate, only_segment
from tests.zc_serializer.values import describe
from tests.zc_serializer.wire import Wire
from zc_serializer.errors import DamagedError
from zc_serializer.image import decoder, extension, header, segments

BREAK = bytes([decoder.OPS.split().index("BREAK")])
EDGES = [
    *(
        sign * (2**bits + step)
        for bits in (8, 16, 30, 31, 60, 63)
        for step in (-1, 0)
        for sign in (1, -1)
    ),
    *(None, True, False, 0, -5, -6, 257, 0.5, float("inf"), (), "é", b"ab", [1]),
]


def plain(chance, shared, depth=0):
    kind = chance.random()
    if kind < 0.3:
        length = chance.choice([0, 1, 2, 7, 8, 9, 15, 16, 17, 24, 126, 127, 128])
        return "".join(chr(chance.randrange(128)) for _ in range(length))
    if kind < 0.5 and depth < 3:
        length = chance.choice([1, 2, 3] if depth else [1, 2, 3, 30, 31, 32, 33])
        return tuple(plain(chance, shared, depth + 1) for _ in range(length))
    return chance.choice(shared if kind < 0.6 else EDGES)


def plain_records(count, seed):
    chance, shared = random.Random(seed), [f"shared {i}" for i in range(140)] + [(1000, "x")]
    return ((i * 300, plain(chance, shared)) for i in range(count))


@pytest.mark.parametrize("route", ["auto", "auto-copied", "auto-decoder"])
def test_values_at_every_edge_across_breaks(route):
    wire, wanted = Wire(route).send(plain_records(3000, 1)), list(plain_records(3000, 1))
    received = wire.receive()
    assert list(map(describe, received)) == list(map(describe, wanted))
    assert wire.counts["copied_segments"] == wire.counts["segments"] * (route == "auto-copied")
    texts = [value for _, value in received if type(value) is str]
    assert list(map(hash, texts)) == [hash(text.encode().decode()) for text in texts]


def test_one_segment_fills_many_blocks_and_allocates_no_object():
    segments.sweep()
    pinned, shared = extension.native.pinned()[0], "in every record"
    wire = Wire("auto").send((f"key{i}", (i, shared)) for i in range(10_000))
    before = sys.getallocatedblocks()
    held = wire.receive()
    assert sys.getallocatedblocks() - before < 500 and wire.counts["segments"] == 1
    assert held == [(f"key{i}", (i, shared)) for i in range(10_000)]
    held = held[5000]
    segments.sweep()
    assert extension.native.pinned()[0] == pinned + 1 and held == ("key5000", (5000, shared))
    del held
    segments.sweep()
    assert extension.native.pinned()[0] == pinned


def outcome(program, room):
    # From the system allocator, so that a sanitizer sees a read past its end.
    segment, records = bytes(header.SIZE) + program, []
    try:
        records += extension.native.Loader(Harmless(), segment, [(1, 2)], 0, 64, room, b"", False)
    except (ValueError, TypeError, AttributeError, IndexError, OverflowError) as error:
        return type(error), ascii(records)
    return None, ascii(records)


def test_fuzz_the_short_way_against_the_interpreter():
    """With no room, the interpreter does it all, on the heap."""
    chance, errors = random.Random(5), set()
    wires = [Wire("compact").send(plain_records(4, seed)) for seed in range(40)]
    programs = [only_segment(wire)[0][header.SIZE :] for wire in wires]
    for _ in range(ROUNDS):
        program = BREAK.join(chance.sample(programs, chance.randint(1, 3)))
        if chance.random() < 0.9:
            program = mutate(program, chance)
        wanted = outcome(program, 0)
        found = outcome(program, chance.choice([1, 336, 4032, chance.randrange(3000), 1 << 60]))
        assert found == wanted, program
        errors.add(wanted[0])
    segments.sweep()
    assert {None, DamagedError} <= errors
