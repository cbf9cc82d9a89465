"""The parts that the notebooks' figures rest on. The notebooks themselves run the rest."""

import time
from decimal import Decimal
from itertools import islice

import pytest

from benchmarks import answers, paper_data
from spark_itask.application import ZC, application


def test_answers_may_differ_only_in_a_floats_last_digits():
    answers.check([("a", 0.1 + 0.2, 3)], [("a", Decimal("0.3"), 3)], "it")
    for wrong in ([("a", 0.3001, 3)], [("a", 0.3, 4)], [("b", 0.3, 3)], [("a", 0.3)], []):
        with pytest.raises(AssertionError, match="should give"):
            answers.check(wrong, [("a", Decimal("0.3"), 3)], "it")


@pytest.mark.slow(in_ci=True)
def test_the_join_gets_each_order_with_its_items():
    rows = list(islice(paper_data.records("hash join", None, None), 9))
    assert [row[:2] for row in rows] == [(1, 0), *[(1, 1)] * 6, (2, 0), (2, 1)]


def test_a_short_input_is_staged_whole(tmp_path):
    staged = paper_data.Staged(iter(range(1234)), tmp_path / "records")
    assert [staged.available(n) for n in (10, 5000, 700)] == [10, 1234, 700]


@pytest.mark.slow
@pytest.mark.spark
@pytest.mark.parametrize("conf", [{}, ZC], ids=["stock", "plugin"])
def test_the_clock_counts_the_shuffle_and_not_the_work_around_it(conf):
    from pyspark import cloudpickle

    from benchmarks import shuffle_clock

    class Slow:
        def __reduce__(self):
            time.sleep(0.2)
            return time.sleep, (0.4,)

    def work(record):
        time.sleep(1)
        return record

    cloudpickle.register_pickle_by_value(shuffle_clock)
    with application(conf) as sc, shuffle_clock.shuffle_clock(sc) as seconds:
        pairs = sc.range(1, numSlices=1).map(work).map(lambda key: (key, Slow()))
        start = time.perf_counter()
        assert pairs.partitionBy(1).map(work).collect() == [(0, None)]
        around = time.perf_counter() - start - 2
    assert seconds["write"] >= 0.2
    assert seconds["read"] >= 0.4
    assert seconds["write"] + seconds["read"] <= around
