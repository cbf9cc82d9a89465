"""The form of a segment follows its records, and never shows in them."""

import os

import pytest

from tests.zc_serializer.wire import Wire
from zc_serializer.image import header
from zc_serializer.shuffle import handle
from zc_serializer.space.worker.reader import ChunkLost


def small(count):
    return [(f"key{i}", (i, i / 3)) for i in range(count)]


def wide(count):
    return [(i, f"{i}" + "漢字" * 200) for i in range(count)]


def forms(wire):
    """A letter for each segment, in the order of writing: an image, or compact."""
    extents = [piece.segment for _, data in wire.handles for piece in handle.parse(data).pieces]
    heads = [header.parse(wire.read(extent), header.subspace()) for extent in sorted(extents)]
    return "".join("i" if head.address else "c" for head in heads)


def test_small_records_go_through_chunks_in_the_compact_form():
    wire = Wire("auto").send(records := small(30_000))
    assert set(forms(wire)) == {"c"} and wire.receive() == records
    assert wire.counts["exchange_records"] == len(records) and not wire.counts["inline_records"]
    assert not [name for name in wire.counts if name.startswith("fallback")]
    assert wire.size < Wire("image").send(records).size / 5


def test_the_form_follows_the_records():
    wire = Wire("auto").send(records := wide(1000) + small(80_000))
    found = forms(wire)
    assert found.startswith("ciii") and found.endswith("cc") and wire.receive() == records


def test_the_form_changes_neither_placement_nor_order():
    records = wide(2000) + small(5000) + wide(500)
    mixed, plain = (Wire(route).send(records, 3) for route in ("auto", "portable"))
    assert set(forms(mixed)) == {"c", "i"}
    assert list(map(mixed.receive, range(3))) == list(map(plain.receive, range(3)))


def test_an_executor_without_the_extension_reads_compact_segments_from_chunks():
    shared = "in every record"
    records = [(key, (value, shared)) for key, value in small(3000)] + [(0, bytearray(9000))]
    assert Wire("auto-decoder").send(records).receive() == records


@pytest.mark.parametrize("route", ["auto", "auto-decoder"])
@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_a_damaged_compact_segment_is_refused_before_any_record(route, damage):
    wire = Wire(route).send(small(1000))
    if damage == "flip":
        os.pwrite(wire.file.fileno(), b"damage", wire.size - 50)
    else:
        wire.file.truncate(wire.size - 1)
    with wire.reading() as records, pytest.raises(ChunkLost, match="checksum"):
        next(records)
