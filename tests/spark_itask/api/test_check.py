"""`check` passes a kept promise and shows the first difference of a broken one."""

from collections import Counter
from operator import add

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from examples.itask_word_count import word_count
from spark_itask import check, interruptible

NUMBERS = [5, 3, 8, 3, 1, 9, 5, 2]


def count(records):
    return Counter(records).items()


@pytest.mark.parametrize(
    "function",
    [
        interruptible(count, merge=add),
        interruptible(lambda records: [(n, 1) for n in records], merge=add),
        interruptible(count, key=abs),
        interruptible(sorted, sorted_by=abs),
        interruptible(lambda index, records: [(index, n) for n in records], indexed=True),
        interruptible(lambda records: [np.array([n, np.nan]) for n in records]),
        lambda records: [n + 1 for n in records],
    ],
)
def test_a_kept_promise_passes(function):
    assert check(function, NUMBERS).interrupts >= len(set(NUMBERS))


@pytest.mark.parametrize("function", [interruptible(count), count])
def test_the_first_difference_is_shown(function):
    with pytest.raises(AssertionError, match=r"count .* output 0 is \(5, 2\) .* and \(5, 1\)"):
        check(function, NUMBERS)


def test_a_merge_that_is_not_associative_is_caught():
    mean = interruptible(lambda ns: [("mean", np.mean(list(ns)))], merge=lambda a, b: (a + b) / 2)
    with pytest.raises(AssertionError, match="mean"):
        check(mean, NUMBERS)


def test_order_can_be_ignored():
    with pytest.raises(AssertionError, match="Only the order differs"):
        check(interruptible(sorted), NUMBERS)
    assert check(interruptible(sorted), NUMBERS, ignore_order=True)
    assert check(word_count, ["a b", "b c", "c a d"], ignore_order=True)
    with pytest.raises(AssertionError, match="several calls give"):
        check(interruptible(set), NUMBERS, ignore_order=True)


def test_floats_have_a_tolerance():
    total = interruptible(lambda numbers: [np.cumsum(list(numbers))[-1]], combine=add)
    sample = [0.1 * n for n in range(1, 40)] + [0.7] * 9
    assert check(total, sample)
    with pytest.raises(AssertionError):
        check(total, sample, tolerance=0)


def test_a_function_that_changes_its_records_leaves_the_sample_alone():
    sample = [[1], [2], [3]]
    assert check(interruptible(lambda lists: [items.pop() for items in lists]), sample)
    assert sample == [[1], [2], [3]]


@pytest.mark.parametrize("options", [{}, {"key": abs}])
def test_a_sample_too_large_for_one_call_is_replayed(options):
    failures = iter(range(100))

    def at_most_four(records):
        if len(held := list(records)) > 4:
            assert next(failures, None) is not None, "the calls do not get smaller"
            raise MemoryError
        return held

    assert check(interruptible(at_most_four, replay=True, **options), NUMBERS)


def test_tables_are_cut_by_rows():
    def totals(batches):
        yield pd.concat(batches).groupby("k", as_index=False).sum()

    frame = pd.DataFrame({"k": NUMBERS, "v": 1.5})
    assert check(interruptible(totals, key="k"), frame).records == len(NUMBERS)
    assert check(interruptible(list), pa.Table.from_pandas(frame))
    with pytest.raises(AssertionError, match="totals does not keep its promise"):
        check(interruptible(totals), frame)


@pytest.mark.parametrize(("sample", "message"), [([1], "two records"), ("ab", "A sample is a")])
def test_a_sample_that_proves_nothing_is_refused(sample, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check(interruptible(list), sample)


def test_a_null_is_a_null_whatever_its_batchs_dtype():
    def parse(batches):
        for frame in batches:
            yield pd.DataFrame({"n": [int(text) if text else None for text in frame["text"]]})

    assert check(parse, pd.DataFrame({"text": ["1", "", "2"]}))
