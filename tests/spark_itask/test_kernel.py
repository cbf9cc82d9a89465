"""The C loops and the portable ones keep one contract."""

import os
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

from spark_itask import kernel, portable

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


@given(st.lists(VALUES, min_size=1, max_size=3), st.data())
def test_a_truncated_batch_is_refused(batch, data):
    packed = native.pack(batch)
    with pytest.raises(ValueError, match="did not come from pack"):
        native.unpack(packed[: data.draw(st.integers(0, len(packed) - 1))])


def test_what_packing_would_change_is_left_to_pickle():
    shared, cycle = [], []
    cycle.append(cycle)
    odd = [2**64, bytearray(b"a"), namedtuple("Point", "x")(1), (shared, shared), cycle, {1}]
    assert [native.pack([1, value]) for value in odd] == [None] * len(odd)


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
        [(*row[:3], row[4]) for row in loops.deal(pairs, positions, None, salt, fanout)]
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


class Document:
    def __init__(self, body):
        self.body = body


@both
def test_weights_follow_the_bytes(loops):
    np, pd, pa = map(pytest.importorskip, ("numpy", "pandas", "pyarrow"))
    text, numbers = "x" * 10**6, np.zeros(125_000)
    loops.weigh_tables_with(kernel._weigh_table)
    for record in [
        text,
        (1, [text]),
        {"body": text},
        Document(text),
        [f"{i:0940}" for i in range(1000)],
        {f"{i:0900}" for i in range(1000)},
        bytearray(10**6),
        numbers,
        pd.DataFrame({"text": pd.Series([text[:1000]] * 1000, dtype=object)}),
        pa.record_batch({"number": numbers}),
    ]:
        assert 0.8e6 < loops.weigh(record) < 1.3e6, type(record)


@both
def test_a_gate_that_is_cut_keeps_the_record_and_stays_shut(loops):
    source, pending = iter("abcd"), []
    gate = loops.Gate(source, lambda gate, record, weight: record == "c", pending)
    assert (list(gate), list(gate), gate.cut, gate.count) == (["a", "b"], [], True, 2)
    gate = loops.Gate(source, lambda *_: False, pending)
    assert (list(gate), gate.ended) == (["c", "d"], True)


def test_the_sampler_sees_a_peak_that_has_passed():
    native.watch(0)
    try:
        before = native.usage()[1]
        block = b"x" * (64 << 20)
        time.sleep(0.1)
        del block
        _, now, _, peak = native.usage()
    finally:
        native.unwatch()
    assert now < before + (32 << 20) < peak


def test_every_contract_holds_without_the_extension():
    here = Path(__file__).parent
    files = [here / name for name in ("test_contracts.py", "test_decorator.py")]
    command = [sys.executable, "-m", "pytest", "-qx", "-k", "not aborts and not True", *files]
    done = subprocess.run(
        command, env={**os.environ, "SPARK_ITASK_PORTABLE": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:]
