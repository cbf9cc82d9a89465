"""One suite over every contract: however the input is cut, the result is the uncut function's."""

from collections import Counter, defaultdict
from itertools import groupby
from operator import add, itemgetter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from _spark_plugin.settings import Settings
from spark_itask import BrokenPromiseError, current_slice, interruptible
from spark_itask.runtime.task import Task, simulate
from tests.spark_itask.forcing import MB, cut_at, in_child

KEYS = st.sampled_from([None, 0, 1, 1.0, True, -1, -2, "a", "é", (1, "a"), b"a", 2**70, 2.5])
RECORDS = st.lists(st.tuples(KEYS, st.integers(-3, 3)), max_size=40)
LENGTHS = st.lists(st.integers(1, 9), min_size=1, max_size=6)
first, second = itemgetter(0), itemgetter(1)


def doubled(records):
    return [record for record in records for _ in range(abs(record[1]))]


def joined(records):
    texts = defaultdict(str)
    for key, value in records:
        texts[key] += f"{value},"
    return texts.items()


def as_text(records):
    return ((key, f"{value},") for key, value in records)


def summary(records):
    yield [value for _, value in records]


def groups(records):
    lists = defaultdict(list)
    for key, value in records:
        lists[key].append(value)
    return [(key, tuple(values)) for key, values in lists.items()]


def runs(records):
    return [(key, [value for _, value in run]) for key, run in groupby(records, first)]


def numbered(records):
    return enumerate(records, current_slice().offset)


def headless(records):
    if current_slice().is_first:
        next(records, None)
    yield from records


def ascending(records):
    return sorted(records, key=second)


def descending(records):
    yield from sorted(records, key=second, reverse=True)


CONTRACTS = {
    "plain": (doubled, {}),
    "offset": (numbered, {}),
    "header": (headless, {}),
    "merge": (joined, {"merge": add}),
    "combine": (summary, {"combine": add}),
    "sorted_by": (ascending, {"sorted_by": second}),
    "reverse": (descending, {"sorted_by": second, "reverse": True}),
    "key": (groups, {"key": first}),
    "boundary": (runs, {"boundary": first}),
    "boundary and merge": (joined, {"boundary": first, "merge": add}),
}


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("contract", CONTRACTS)
@settings(max_examples=40)
@given(records=RECORDS, lengths=LENGTHS)
def test_cut_anywhere_equals_uncut(contract, replay, records, lengths):
    function, options = CONTRACTS[contract]
    decorated = interruptible(function, replay=replay, **options)
    output, stats = cut_at(lengths, decorated, iter(records))
    expected = list(function(iter(records)))
    if "key" in options:
        assert Counter(map(repr, output)) == Counter(map(repr, expected))
    else:
        assert repr(output) == repr(expected)
    assert stats.records == len(records)
    if len(records) > lengths[0] and "boundary" not in options:
        assert stats.interrupts


@pytest.mark.parametrize("contract", CONTRACTS)
@settings(max_examples=30)
@given(records=RECORDS, most=st.integers(1, 12))
def test_replay_after_aborts_equals_uncut(contract, records, most):
    function, options = CONTRACTS[contract]

    def greedy(records):
        records = list(records)
        unit = {"key": lambda: groups(records), "boundary": lambda: runs(records)}
        units = next((unit[name]() for name in unit if name in options), records)
        output = list(function(iter(records)))
        if len(units) > max(most, 2 * ("key" in options)):  # -1 and -2 have one hash
            raise MemoryError
        return output

    output, _ = cut_at([40], interruptible(greedy, replay=True, **options), iter(records))
    arrange = sorted if "key" in options else list
    assert arrange(map(repr, output)) == arrange(map(repr, function(iter(records))))


@given(records=RECORDS, lengths=LENGTHS)
def test_merge_joins_the_repeated_keys_of_one_call(records, lengths):
    decorated, expected = interruptible(as_text, merge=add), list(joined(records))
    assert repr(list(decorated(records))) == repr(expected)
    assert repr(cut_at(lengths, decorated, records)[0]) == repr(expected)


@given(records=RECORDS, lengths=LENGTHS)
def test_key_with_sorted_by_is_sorted_and_whole(records, lengths):
    def totals(records):
        return sorted(((repr(key), sum(values)) for key, values in groups(records)), key=second)

    output, _ = cut_at(lengths, interruptible(totals, key=first, sorted_by=second), records)
    assert output == sorted(output, key=second)
    assert sorted(output) == sorted(totals(records))


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("contract", CONTRACTS)
def test_an_empty_partition_gets_one_call(contract, replay):
    function, options = CONTRACTS[contract]
    output, stats = cut_at([1], interruptible(function, replay=replay, **options), iter([]))
    assert (output, stats.calls) == (list(function(iter([]))), 1)


@pytest.mark.parametrize("contract", CONTRACTS)
def test_a_small_partition_gets_one_call(contract):
    function, options = CONTRACTS[contract]
    calls = []

    def counted(records):
        calls.append(1)
        return function(records)

    records = [(i % 7, i % 3) for i in range(2000)]
    assert list(interruptible(counted, **options)(records)) == list(function(iter(records)))
    assert len(calls) == 1


@pytest.mark.parametrize("lengths", [[2], [100]])
def test_a_broken_order_names_the_function_and_the_record(lengths):
    decorated = interruptible(doubled, sorted_by=second)
    with pytest.raises(BrokenPromiseError, match=r"doubled .* gave \('b', 1\) after \('a', 2\)"):
        cut_at(lengths, decorated, [("a", 2), ("b", 1), ("c", 3)])


@pytest.mark.parametrize("record", ["ab", 5, (1, 2, 3), {"a": 1, "b": 2}])
def test_a_merge_output_that_is_not_a_pair_is_named(record):
    with pytest.raises(BrokenPromiseError, match="list has merge=") as raised:
        list(interruptible(list, merge=add)([("a", 1), record]))
    assert repr(record) in str(raised.value)


def test_two_summaries_are_refused():
    with pytest.raises(BrokenPromiseError, match="one summary, but after 1 it gave 2"):
        list(interruptible(list, combine=add)([1, 2]))


def test_a_skewed_key_is_split_from_its_neighbours():
    records = [("hot" if i % 2 else i, i) for i in range(2000)]
    sizes = []

    def sized(records):
        sizes.append(len(records := list(records)))
        return groups(records)

    output, stats = cut_at([50], interruptible(sized, key=first), records)
    assert dict(output) == dict(groups(records))
    assert max(sizes) == 1000
    assert stats.counters["splits"]


@pytest.mark.parametrize(
    "options", [{"merge": "fail"}, {"sorted_by": "fail"}, {"key": "fail"}, {"boundary": "fail"}]
)
def test_stop_iteration_from_a_callback_does_not_shorten_the_result(options):
    def fail(*_):
        raise StopIteration

    with pytest.raises(RuntimeError, match="StopIteration"):
        cut_at([2], interruptible(list, **dict.fromkeys(options, fail)), [(1, 1)] * 9)


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("contract", CONTRACTS)
def test_cuts_that_are_not_forced_equal_uncut(contract, replay):
    """A forced cut looks at every record, and a real one only at some."""
    function, options = CONTRACTS[contract]
    records = [(i // 7, i % 3) for i in range(20_000)]
    with simulate(Task(Settings(memory=16 * MB))) as task:
        output = list(interruptible(function, replay=replay, **options)(iter(records)))
    arrange = sorted if "key" in options else list
    assert arrange(output) == arrange(function(iter(records)))
    assert task.counters.freeze().interrupts


def refilled(records):
    pair = [None, []]
    for pair[0], value in records:
        pair[1][:] = [value]
        yield pair


@pytest.mark.parametrize("lengths", [[1], [3], [100]])
@pytest.mark.parametrize("options", [{"replay": True}, {"merge": add}, {"sorted_by": first}])
def test_a_function_may_refill_one_object_for_every_output(options, lengths):
    output, _ = cut_at(lengths, interruptible(refilled, **options), ((n, n) for n in range(7)))
    assert list(map(tuple, output)) == [(n, [n]) for n in range(7)]


@pytest.mark.parametrize("options", [{}, {"replay": True}, {"key": first}, {"boundary": first}])
def test_upstream_may_refill_one_object_for_every_record(options):
    read = interruptible(lambda pairs: [(key, *values) for key, values in pairs], **options)
    records = [(n, n) for n in range(7)]
    assert sorted(cut_at([3], read, refilled(records))[0]) == records


def test_a_summary_may_be_cleared_after_it_is_yielded():
    def tidy(numbers):
        yield (held := list(numbers))
        held.clear()

    assert cut_at([2], interruptible(tidy, combine=add), range(5))[0] == [[0, 1, 2, 3, 4]]


def test_a_key_may_hold_lists_dicts_and_sets():
    keys = [[1], (1, [2]), {"a": [1]}, {3}, bytearray(b"a"), "plain", (1, 2)]
    sizes = interruptible(lambda records: Counter(map(repr, records)).values(), key=lambda key: key)
    assert cut_at([1], sizes, keys * 3)[0] == [3] * len(keys)


def test_a_large_refilled_object_is_noticed_however_little_memory_is_left():
    def refilled_buffer(records):
        pair = [None, bytearray(2 * MB)]
        for pair[0] in records:
            pair[1][-1] = pair[0]
            yield pair

    function = interruptible(refilled_buffer, sorted_by=first)
    output, _ = in_child(lambda: [(n, data[-1]) for n, data in function(range(4))], 24 * MB)
    assert output == [(n, n) for n in range(4)]
