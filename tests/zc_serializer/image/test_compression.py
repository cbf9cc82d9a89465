"""Large values are compressed where that pays, and arrive as they would have."""

import os
import pickle
import random
import weakref
from collections import Counter

import pytest

from tests.zc_serializer.image.test_damage import ROUNDS, mutate
from tests.zc_serializer.wire import Wire
from zc_serializer.errors import DamagedError
from zc_serializer.image import blobs, compression
from zc_serializer.space.worker.reader import ChunkLost

NOISE = random.Random(0).randbytes(64_000)
SPARSE = b"".join(NOISE[at : at + 8] + bytes(120) for at in range(0, 4000, 8))
DEEP = []
for _ in range(140):
    DEEP = [DEEP]


def sent_bytes(wire):
    return wire.size + sum(len(data) for _, data in wire.handles)


@pytest.mark.parametrize("route", ["auto", "auto-decoder", "compact", "compact-blobs"])
@pytest.mark.parametrize("data", [bytes(64_000), SPARSE], ids=["zeros", "sparse"])
@pytest.mark.parametrize("deferred", [False, True])
def test_arrays_shrink_and_each_arrives_with_its_own_memory(route, data, deferred):
    numpy = pytest.importorskip("numpy")
    arrays = [numpy.frombuffer(data).copy() for _ in range(3)] + [numpy.frombuffer(data)]
    wire = Wire(route).send((0, (array, DEEP if deferred else None)) for array in arrays)
    assert sent_bytes(wire) < len(data) / 2
    received = [array for _, (array, _) in wire.receive()]
    assert [array.flags.writeable for array in received] == [True, True, True, False]
    received[0][:] = 1
    assert [array.tobytes() for array in received[1:]] == [data] * 3


@pytest.mark.parametrize("route", ["auto", "compact"])
def test_arrays_that_shrink_do_not_pile_up_in_records_that_wait_for_pickle(route):
    numpy = pytest.importorskip("numpy")
    alive, counts = weakref.WeakValueDictionary(), []

    def record(i):
        alive[i] = array = numpy.zeros(16_000)
        counts.append(len(alive))
        return i, (array, DEEP)

    assert Wire(route).send(map(record, range(400))).counts["pickled_records"] == 400
    assert max(counts) < 40


def test_a_handle_that_holds_compressed_bytes_does_not_wait_for_more():
    buffers = [pickle.PickleBuffer(NOISE[:500] + bytes(100_000)) for _ in range(200)]
    wire = Wire("auto").send((0, (buffer, DEEP)) for buffer in buffers)
    assert max(len(data) for _, data in wire.handles) < 20_000 < sent_bytes(wire) - wire.size
    assert [value for _, (value, _) in wire.receive()] == list(map(bytes, buffers))


@pytest.mark.parametrize("route", ["auto", "auto-decoder"])
@pytest.mark.parametrize("value", [SPARSE, bytearray(SPARSE), "é\ud800" * 30_000], ids=type)
def test_a_value_is_stored_once_and_keeps_its_type(route, value):
    wire = Wire(route).send(((i, value) for i in range(4)), 4)
    assert wire.size < 8000 and wire.counts["deduplicated_bytes"] >= 3 * len(value)
    for reducer in range(4):
        [(_, received)] = wire.receive(reducer)
        assert type(received) is type(value) and received == value


def test_a_compressed_value_is_not_taken_for_one_that_has_those_bytes():
    value = NOISE[:9000] + bytes(200_000)
    packed = compression.compress(memoryview(value), 2)
    records = [(0, value), (1, packed), (2, value)]
    assert len(packed) >= blobs.LARGE and Wire("auto").send(records).receive() == records


def test_random_bytes_cost_only_a_sample(monkeypatch):
    sizes, compress = [], compression.block.compress
    monkeypatch.setattr(
        compression.block, "compress", lambda data: sizes.append(len(data)) or compress(data)
    )
    wire = Wire("auto").send([(0, NOISE)])
    assert 0 < sum(sizes) < len(NOISE) / 20 and wire.receive() == [(0, NOISE)]


def test_a_sample_that_misleads_leaves_the_value_as_it_is():
    value = bytearray(NOISE)
    for at in range(8000, 64_000, 16_000):
        value[at : at + 512] = bytes(512)
    assert compression.compress(memoryview(value), 2) is None


def test_the_exchange_route_compresses_nothing():
    assert Wire("image").send([(0, bytes(64_000))]).size > 64_000


@pytest.mark.parametrize("value", [SPARSE, bytearray(SPARSE), bytearray(9000)], ids=len)
def test_damage_is_caught_before_expanding(value, monkeypatch):
    wire = Wire("auto").send([(0, value)])
    os.pwrite(wire.file.fileno(), b"damage", 80)
    monkeypatch.setattr(compression, "expand", None)
    with pytest.raises(ChunkLost, match="checksum"):
        wire.receive()


def test_fuzz_an_enclosed_value_past_its_checksum():
    wire, chance, outcomes = Wire("compact"), random.Random(4), Counter()
    value = pickle.PickleBuffer(SPARSE[:9000])
    reference, _, _ = blobs.BlobWriter(wire, Counter(), 1 << 20).store(value, blobs.BYTES)
    reader = blobs.BlobReader(wire, Counter(), 0)
    assert reader.fetch(reference) == SPARSE[:9000]
    for _ in range(ROUNDS):
        # Without the size's top byte, which would only ask for gigabytes.
        changed = reference[:1] + mutate(reference[1:], chance)
        try:
            outcomes[type(reader.fetch(changed[:4] + b"\0" + changed[5:]))] += 1
        except DamagedError:
            outcomes[DamagedError] += 1
    assert set(outcomes) == {bytes, DamagedError}
