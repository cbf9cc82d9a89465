"""The C loops and the portable ones keep one contract."""

import gc
import mmap
import os
import pickle
import subprocess
import sys
import time
from array import array
from collections import namedtuple
from operator import add, itemgetter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_itask.kernel import portable, portable_operators, weights
from tests.spark_itask.starving import starved

native = pytest.importorskip("spark_itask._native")
both = pytest.mark.parametrize("loops", [native, portable], ids=["native", "portable"])

ATOMS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(),
    st.text(st.characters()),
    st.text("aÿ\ud800", max_size=300),
    st.binary(max_size=300),
)
VALUES = st.recursive(
    ATOMS,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)
PAIRS = st.lists(st.tuples(st.integers(-3, 9) | st.sampled_from([1.0, "a", None]), st.text("xy")))


@given(st.lists(VALUES, max_size=5))
def test_a_packed_batch_comes_back_the_same(batch):
    assert ascii(native.unpack(native.pack(batch))) == ascii(batch)
    assert ascii(list(native.unpack_lazily(native.pack(batch)))) == ascii(batch)


@given(st.lists(VALUES, min_size=1, max_size=3), st.data())
def test_a_truncated_batch_is_refused(batch, data):
    packed = native.pack(batch)
    truncated = packed[: data.draw(st.integers(0, len(packed) - 1))]
    for unpack in (native.unpack, native.unpack_lazily):
        with pytest.raises(ValueError, match="did not come from pack"):
            list(unpack(truncated))


def test_what_packing_would_change_is_left_to_pickle():
    shared, cycle = [], []
    cycle.append(cycle)
    odd = [2**64, bytearray(b"a"), namedtuple("Point", "x")(1), (shared, shared), cycle, {1}]
    assert [native.pack([1, value]) for value in odd] == [None] * len(odd)


@pytest.mark.parametrize("inner", [list, dict])
def test_a_container_that_a_record_holds_twice_through_a_tuple_is_left_to_pickle(inner):
    holder = ((inner(),),)
    assert native.pack([(holder, holder)]) is None
    assert native.unpack(native.pack([holder])) == [holder]


@pytest.mark.parametrize(
    "part", ["x" * 999, "€" * 999, b"x" * 999, tuple(range(999)), "ab"], ids=type
)
def test_a_record_that_packing_would_swell_is_left_to_pickle(part):
    assert native.pack([[part] * 30_000]) is None
    assert native.pack([[part] * 3] * 500) is not None


def test_a_large_record_that_repeats_nothing_is_packed():
    body = "x" * (2 << 20)
    batch = [("key", body), [str(i) for i in range(50_000)]]
    assert pickle.dumps(native.unpack(native.pack(batch))) == pickle.dumps(batch)


@both
@given(
    st.lists(st.lists(st.integers(-4, 4) | st.sampled_from([0.5, 2**70])), max_size=7),
    st.booleans(),
)
def test_merge_is_a_stable_sort(loops, runs, reverse):
    key = itemgetter(0)
    runs = [
        sorted(((n, index, at) for at, n in enumerate(run)), key=key, reverse=reverse)
        for index, run in enumerate(runs)
    ]
    merged = list(loops.Merge(tuple(runs), key, reverse, lambda *_: pytest.fail("in order")))
    assert merged == sorted((row for run in runs for row in run), key=key, reverse=reverse)


@given(PAIRS, st.integers(0, 5), st.integers(1, 9), st.booleans())
def test_both_deal_alike(pairs, salt, fanout, listed):
    positions = array("q", range(0, 2 * len(pairs), 2)).tobytes() if listed else 7
    one, other = (
        [(*row[:3], row[4]) for row in loops.hash_partition(pairs, positions, None, salt, fanout)]
        for loops in (native, portable)
    )
    assert one == other
    assert sum(len(row[1]) for row in one) == len(pairs)


@given(PAIRS)
def test_both_fold_alike(pairs):
    positions, tables = array("q", range(len(pairs))).tobytes(), ({}, {})
    one = native.fold(tables[0], [*pairs, "no"], add, positions)
    other = portable.fold(tables[1], [*pairs, "no"], add, positions)
    assert (one[0], one[2], repr(tables[0])) == (len(pairs), other[2], repr(tables[1]))


def packed_for_folding(pairs, length=3):
    batches = [native.pack(pairs[at : at + length]) for at in range(0, len(pairs), length)]
    return b"".join(batches), array("q", range(1 << 40, (1 << 40) + len(pairs))).tobytes()


KEYS = st.recursive(
    st.sampled_from([None, 0, -1, 97, 2**31, -(2**63), "", "a", b"a", "ÿ", "Ā", "😀", "a" * 300]),
    lambda inner: st.lists(inner, max_size=2).map(tuple),
    max_leaves=3,
)


@given(st.lists(st.tuples(KEYS, VALUES)), st.sampled_from([tuple, list]), st.integers(1, 9))
def test_packed_pairs_fold_as_in_a_dict(pairs, kind, length):
    def merge(old, new):
        return [old, new]

    data, positions = packed_for_folding(list(map(kind, pairs)), length)
    table = {}
    firsts = array("q", portable.fold(table, pairs, merge, positions)[2])
    _, rows, _ = native.fold_packed(data, positions, merge, 0)
    assert ascii(list(rows)) == ascii(list(zip(firsts, table, table.values(), strict=True)))


def test_packed_keys_that_share_a_hash_stay_apart():
    keys = range(400_000)  # about 18 pairs of them share the 32 bits that are kept
    packed = packed_for_folding([(key, 1) for key in keys] * 2, 999)
    _, rows, _ = native.fold_packed(*packed, add, 0)
    assert [row[1:] for row in rows] == [(key, 2) for key in keys]


@pytest.mark.parametrize("key", [1.0, True, False, float("nan"), ("a", (1.0,)), [1], {}], ids=repr)
def test_packed_keys_whose_bytes_do_not_decide_are_refused(key):
    assert native.fold_packed(*packed_for_folding([(1, 1), (key, 1)]), add, 0) is None


def test_a_packed_fold_tells_the_bytes_of_its_largest_key():
    pairs = [("a", "x" * 1500), ("b", "x" * 1000), ("b", "x" * 1000), ("c", "")]
    assert 2000 < native.fold_packed(*packed_for_folding(pairs), add, 0)[2] < 2100


@given(st.lists(st.tuples(KEYS, VALUES), min_size=1, max_size=4), st.data())
def test_packed_pairs_that_do_not_match_their_positions_are_refused(pairs, data):
    packed, positions = packed_for_folding(pairs)
    cut = packed[: data.draw(st.integers(0, len(packed) - 1))]
    for wrong in [(cut, positions), (packed, positions[8:]), (packed, positions * 2)]:
        with pytest.raises(ValueError, match="did not come from pack"):
            native.fold_packed(*wrong, add, 0)


def test_a_merge_that_raises_stop_iteration_does_not_end_a_packed_fold():
    packed = packed_for_folding([(1, 1)] * 2)
    _, rows, _ = native.fold_packed(*packed, lambda *_: next(iter(())), 0)
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(rows)


@both
def test_a_key_that_raises_stop_iteration_does_not_end_a_merge(loops):
    with pytest.raises(RuntimeError) as raised:
        list(loops.Merge(([1], [2]), lambda _: next(iter(())), False))
    assert isinstance(raised.value.__cause__, StopIteration)


@both
def test_a_merge_that_failed_neither_goes_on_nor_ends(loops):
    merged = loops.Merge(([1, "two", 3], [2]), None, False)
    with pytest.raises(TypeError):
        list(merged)
    with pytest.raises(RuntimeError, match="earlier error"):
        next(merged)


@both
@pytest.mark.parametrize("kind", ["SliceIterator", "Merge", "OutputIterator"])
def test_a_cycle_through_an_iterator_is_freed(loops, kind):
    def cycle(value):
        def records():
            yield iterator, value

        if kind == "SliceIterator":
            iterator = loops.SliceIterator(records(), lambda *_: True, [])
        elif kind == "Merge":
            iterator = loops.Merge((records(),), None, False)
        else:
            iterator = loops.OutputIterator(records(), None)
        next(iterator, None)

    value = object()
    before = sys.getrefcount(value)
    cycle(value)
    gc.collect()
    gc.collect()
    assert sys.getrefcount(value) == before


@both
def test_a_slice_iterator_remembers_a_memory_error_that_follows_another_error(loops):
    def fail(error):
        raise error

    errors = [ValueError(), MemoryError(), KeyError(), MemoryError()]
    iterator = loops.SliceIterator(map(fail, errors), lambda *_: False, [])
    for error in errors:
        with pytest.raises(type(error)):
            next(iterator)
    assert iterator.error is errors[1]


@pytest.mark.parametrize("waiting", [0, 1])
@pytest.mark.parametrize("check", [lambda *_: True, lambda *_: False, lambda *_: 1 / 0])
def test_a_slice_iterator_without_memory_keeps_the_record_or_the_error(check, waiting):
    for nth in range(12):
        source = iter(["first"])
        pending = [next(source) for _ in range(waiting)]
        iterator = native.SliceIterator(source, check, pending)
        outcome = starved(nth, next, iterator, None)
        assert isinstance(outcome, Exception) == (iterator.error is not None)
        assert "first" in [outcome, *pending] or isinstance(iterator.error, MemoryError)


def test_the_extension_and_its_twins_have_the_same_names():
    twins = {
        name
        for module in (portable, portable_operators, weights)
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
    }
    assert twins - {"as_pair", "staying_failed"} == {
        name for name in vars(native) if not name.startswith("_")
    }


@both
def test_a_slice_that_is_cut_keeps_the_record_and_stays_shut(loops):
    source, pending = iter("abcd"), []
    iterator = loops.SliceIterator(source, lambda iterator, record, weight: record == "c", pending)
    assert (list(iterator), list(iterator), iterator.cut, iterator.count) == (
        ["a", "b"],
        [],
        True,
        2,
    )
    iterator = loops.SliceIterator(source, lambda *_: False, pending)
    assert (list(iterator), iterator.ended) == (["c", "d"], True)


def test_the_sampler_sees_a_peak_that_has_passed():
    native.watch(0)
    try:
        before = native.usage()[1]
        with mmap.mmap(-1, 64 << 20, mmap.MAP_PRIVATE) as block:  # ASan's malloc keeps freed pages
            block[:: mmap.PAGESIZE] = bytes(len(block) // mmap.PAGESIZE)
            time.sleep(0.5)
        _, now, _, peak = native.usage()
    finally:
        native.unwatch()
    assert now < before + (32 << 20) < peak


@pytest.mark.slow(in_ci=True)
def test_every_contract_holds_without_the_extension():
    here = Path(__file__).parents[1]
    files = [here / name for name in ("contracts/test_contracts.py", "api/test_decorator.py")]
    command = [sys.executable, "-m", "pytest", "-qx", "-k", "not aborts and not True", *files]
    done = subprocess.run(
        command, env={**os.environ, "SPARK_ITASK_PORTABLE": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:]
