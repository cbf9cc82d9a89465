"""The operators' benchmarks check what a job really gives."""

from functools import partial

import pytest

pytest.importorskip("pyspark")

from benchmarks import harness, operators, operators_elsewhere, operators_memory


def test_the_memory_benchmark_sees_keys_out_of_order():
    ends = []
    assert list(operators_memory.ascending([(1, "a"), (1, "b"), (5, "c")], ends)) == ["a", "b", "c"]
    assert ends == [1, 5]
    with pytest.raises(AssertionError, match="out of order"):
        list(operators_memory.ascending([(1, "a"), (5, "b"), (4, "c")], []))


@pytest.mark.spark
@pytest.mark.slow
def test_a_sort_is_checked_by_its_rows_and_their_order():
    scale, contents = 0.001, partial(operators.contents, "sortByKey")
    case = operators.CASES["sortByKey"]
    rows = sorted(operators.pairs(operators.sizes(case, scale)[1], operators.spans(case, scale, 0)))
    with harness.application(operators_elsewhere.SQL) as sc:
        expected = contents(sc.parallelize(rows, 3))
        assert operators.verify("sortByKey", scale, sc) == expected
        assert operators_elsewhere.order(scale, sc) == expected
        assert contents(sc.parallelize([rows[1], rows[0], *rows[2:]], 3)) != expected
        sums = operators_elsewhere.in_dataframes("sortByKey", scale, sc)
        assert sums == (len(rows), sum(value for _, value in rows))
