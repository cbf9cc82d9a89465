"""How many buckets there are, and that a key's records stay in order on every way into them."""

from array import array
from itertools import cycle
from operator import add, itemgetter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_itask import interruptible, kernel
from spark_itask.runtime.scale_loop import ScaleLoop
from spark_itask.runtime.task import Task
from spark_itask.spill.buckets import FANOUT, Buckets, ByKey
from tests.spark_itask.forcing import MB, cut_at, in_child

native_only = pytest.mark.skipif(not kernel.NATIVE, reason="only the C packs")


def filled(partitioner, outputs, room=40 * MB):
    with ScaleLoop("buckets", Task()) as loop:
        loop.budget.pressed, loop.budget.room = lambda: False, room
        buckets = Buckets(loop, partitioner)
        for output in outputs:
            buckets.extend(output)
        return buckets.finish()


@native_only
@pytest.mark.parametrize(
    ("value", "room", "fanout"), [(1, 40 * MB, 640), (1, 999 * MB, 1024), (1j, 40 * MB, FANOUT)]
)
def test_the_first_records_and_the_room_decide_the_number_of_buckets(value, room, fanout):
    pairs = [(i, value) for i in range(20_000)]
    assert len(filled(ByKey(), [[], pairs], room)) == fanout


@native_only
def test_small_slices_share_their_batches():
    outputs = ([(i, 1) for i in range(at, at + 100)] for at in range(0, 5000, 100))
    assert {len(bucket.batches) for bucket in filled(ByKey(), outputs, MB)} == {1}


@given(
    st.lists(
        st.lists(
            st.tuples(
                st.sampled_from([0, 1, 1.0, "a", (1,), [1], 1 << 70]),
                st.sampled_from([0, "x" * 3000, "x" * 9000, 1j]),
            )
        )
    )
)
def test_packed_pickled_and_large_records_keep_their_order_and_positions(outputs):
    records, found, homes = [record for output in outputs for record in output], {}, {}
    for bucket in filled(ByKey(itemgetter(0)), outputs):
        positions = array("q", b"".join(places for _, places in bucket.batches))
        assert list(positions) == sorted(positions) and len(positions) == bucket.count
        for position, (key, value) in zip(positions, bucket, strict=True):
            found[position] = key, value
            assert homes.setdefault(tuple(key) if key == [1] else key, bucket) is bucket
    assert repr(sorted(found.items())) == repr(list(enumerate(records)))


@pytest.mark.parametrize("options", [{"merge": add}, {"key": itemgetter(0)}], ids=str)
def test_packed_keys_that_all_share_one_hash(options):
    keys = [tuple(-1 - (i >> bit & 1) for bit in range(6)) for i in range(64)]
    assert len(set(map(hash, keys))) == 1

    def joined(pairs):
        table = {}
        for key, value in pairs:
            table[key] = table.get(key, "") + value
        return table.items()

    pairs = list(zip(cycle(keys), map(str, range(500))))
    assert cut_at([9], interruptible(joined, **options), pairs)[0] == list(joined(pairs))


@native_only
@pytest.mark.slow(in_ci=True)
@pytest.mark.parametrize("options", [{"merge": add}, {"key": itemgetter(0)}], ids=str)
def test_many_times_the_memory_needs_no_second_pass(options):
    def job():
        pairs = ((i, f"{i:2000}") for i in range(200_000))
        function = interruptible(lambda pairs: dict(pairs).items(), **options)
        return sum(key for key, _ in function(pairs))

    total, stats = in_child(job, 32 * MB)
    assert total == sum(range(200_000))
    assert stats.counters.get("splits", 0) <= 2  # for the first calls of slow start
    assert "merge passes" not in stats.counters
