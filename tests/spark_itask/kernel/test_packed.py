"""The loops that keep pairs packed: bucket buffers, the grouping of a bucket, the last merge."""

import random
from array import array
from collections import defaultdict
from contextlib import suppress
from itertools import chain
from operator import add, itemgetter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_itask.kernel import portable
from tests.spark_itask.kernel.test_kernel import KEYS, VALUES, packed_for_folding

native = pytest.importorskip("spark_itask._native")
both = pytest.mark.parametrize("loops", [native, portable], ids=["native", "portable"])
PAIRS = st.lists(st.tuples(KEYS, VALUES))


@pytest.fixture(autouse=True, scope="module")
def _twins_with_a_codec():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(portable, "pack", native.pack)
        patch.setattr(portable, "unpack", native.unpack)
        yield


def nest(old, new):
    return [old, new]


def ignore(*_):
    pass


@both
@given(PAIRS, st.integers(1, 5), st.integers(1, 600), st.integers(0, 9), st.booleans())
def test_buffers_give_each_bucket_what_hash_partition_does(loops, pairs, fanout, size, cut, keyed):
    key, got = itemgetter(0) if keyed else None, defaultdict(lambda: [[], b"", 0])

    def write(index, batch, positions, weight, only_hash):
        records = native.unpack(batch)
        hashes = {hash(key) for key, _ in records}
        assert only_hash == (hashes.pop() if len(hashes) == 1 else None)
        assert len(records) == 1 or len(batch) + len(positions) <= size + 10
        for at, more in enumerate([records, positions, weight]):
            got[index][at] += more

    buffers = loops.BucketBuffers(fanout, size)
    position, _ = buffers.add(iter(pairs[:cut]), 7, key, write)
    assert buffers.add(iter(pairs[cut:]), position, key, write) == (7 + len(pairs), [])
    buffers.flush(write)
    wanted = loops.hash_partition(pairs, 7, key, 0, fanout)
    assert ascii([(index, *got[index]) for index in sorted(got)]) == ascii([r[:4] for r in wanted])


@both
@pytest.mark.parametrize("odd", [(1, ["a", {2}]), ([], 1)], ids=["pickled", "unhashable"])
def test_buffers_stop_at_a_record_that_they_cannot_take(loops, odd):
    got, source, buffers = [], iter([(1, 1), odd, (1, 3)]), loops.BucketBuffers(1, 99)

    def write(index, batch, *_):
        got.extend(native.unpack(batch))

    assert buffers.add(source, 0, None, write) == (1, [odd])
    assert buffers.add(source, 2, None, write) == (3, [])
    buffers.flush(write)
    assert got == [(1, 1), (1, 3)]


@both
@pytest.mark.parametrize("fault", ["source", "key", "write", "flush from inside"])
def test_buffers_that_may_have_lost_a_record_stay_failed(loops, fault):
    buffers = loops.BucketBuffers(2, 40)

    def step(name):
        def run(value, *_):
            if name == fault:
                raise RuntimeError(name)
            if name == "write" and fault == "flush from inside":
                buffers.flush(ignore)
            return value

        return run

    with pytest.raises(RuntimeError):
        buffers.add(map(step("source"), range(50)), 0, step("key"), step("write"))
    with pytest.raises(RuntimeError, match="earlier error"):
        buffers.flush(ignore)
    with pytest.raises(RuntimeError, match="earlier error"):
        buffers.add(iter([1]), 0, abs, ignore)


def runs_of(pairs, fanout, most, merge):
    runs = []
    for _, own, positions, *_ in native.hash_partition(pairs, 1 << 40, None, 0, fanout):
        runs += native.fold_packed(packed_for_folding(own)[0], positions, merge, most)[:2]
    return tuple(runs)


@both
@given(PAIRS, st.integers(1, 6), st.sampled_from([0, 20, 100, 9999]), st.booleans())
def test_grouped_and_merged_pairs_are_those_of_a_dict(loops, pairs, fanout, most, positions):
    table, places = {}, array("q", range(1 << 40, (1 << 40) + len(pairs))).tobytes()
    firsts = array("q", portable.fold(table, pairs, nest, places)[2])
    wanted = zip(*[firsts] * positions, table, table.values(), strict=True)
    merged = loops.merge_packed(runs_of(pairs, fanout, most, nest), nest, positions)
    assert ascii(list(merged)) == ascii(list(wanted))


def test_short_chains_wait_in_short_batches_and_long_ones_are_merged_at_once():
    pairs = [(i % 500 if i % 2 else "hot", 1) for i in range(2000)]
    groups, rows, _ = native.fold_packed(*packed_for_folding(pairs), add, 300)
    batches = list(groups)
    assert list(rows) == [(1 << 40, "hot", 1000)]
    assert all(300 <= len(batch) < 350 for batch in batches[:-1])
    wanted = [((1 << 40) + i, i, 1, 1, 1, 1) for i in range(1, 500, 2)]
    assert list(chain.from_iterable(map(native.unpack, batches))) == wanted


def test_a_group_of_many_values_and_a_merge_of_many_runs():
    pairs = [(i % 3000 if i % 2 else -1, [i]) for i in range(6000)]
    portable.fold(table := {}, pairs, add)
    merged = native.merge_packed(runs_of(pairs, 777, 1 << 20, add), add, False)
    assert list(merged) == list(table.items())


@both
def test_a_merge_that_raises_stop_iteration_does_not_end_the_last_merge(loops):
    runs = runs_of([(1, 1)] * 2, 1, 99, add)
    merged = loops.merge_packed(runs, lambda *_: next(iter(())), False)
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(merged)
    with pytest.raises(RuntimeError, match="earlier error"):
        list(merged)


@pytest.mark.parametrize(
    "item",
    [None, b"", (1, 2), (-1, 2, 3), (1 << 47, 2, 3), [(1 << 40, "key")], [("a", 2, 3)], [5]],
    ids=repr,
)
def test_what_is_neither_a_batch_of_groups_nor_a_row_is_refused(item):
    run = iter([native.pack(item) if isinstance(item, list) else item])
    with pytest.raises(ValueError, match="did not come from pack"):
        list(native.merge_packed((run,), add, False))


@pytest.mark.parametrize("rounds", [2000, pytest.param(400_000, marks=pytest.mark.slow)])
def test_damaged_batches_are_refused_or_read_within_their_bounds(rounds):
    """The sanitizers' build is what sees a read out of bounds."""
    draw, refused = random.Random(0), 0
    keys = ["a", "é€", b"b", 7, 1 << 40, None, ("a", 1)]
    values = [1.5, True, "x" * 260, [1, [2]], {"k": (None,)}, "😀"]

    def damaged(data):
        data = bytearray(data)
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(len(data) + 1)
            new = [draw.choice([draw.randrange(13), 255, draw.randrange(256)])]
            data[at : at + draw.choice([0, 1, 1, 1, 9, 999])] = new * draw.choice([0, 1, 1, 8])
        return bytes(data)

    for _ in range(rounds):
        pairs = [(draw.choice(keys), draw.choice(values)) for _ in range(draw.randint(1, 9))]
        data, positions = packed_for_folding(pairs)
        batches = list(native.fold_packed(data, positions, nest, 9999)[0])
        with suppress(ValueError, TypeError):  # a damaged dict may have a list for a key
            if folded := native.fold_packed(damaged(data), positions, nest, 60):
                list(native.merge_packed(folded[:2], nest, True))
        try:
            list(native.merge_packed((map(damaged, batches), iter(batches)), nest, False))
        except (ValueError, TypeError):
            refused += 1
    assert rounds // 2 < refused < rounds
