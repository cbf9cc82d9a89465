"""The operators under a real limit on a worker's address space."""

import operator

import pytest

import spark_itask
from spark_itask.application import OPERATORS, ZC, application

pytestmark = pytest.mark.spark

CASES = [
    "reduceByKey",
    "groupByKey",
    "sortByKey",
    "distinct",
    "growing-values",
    "hot-group",
    "hot-join",
    "repartition",
]


@pytest.fixture(scope="module")
def jobs():
    from pyspark import cloudpickle

    import benchmarks.operators_memory

    cloudpickle.register_pickle_by_value(benchmarks)
    return benchmarks.operators_memory


@pytest.mark.parametrize(
    "conf",
    [pytest.param(OPERATORS, marks=pytest.mark.slow), {**OPERATORS, **ZC}],
    ids=["alone", "both"],
)
def test_a_fifth_of_each_job_in_far_less_memory(jobs, conf):
    with application({**conf, "spark.executor.pyspark.memory": "140m"}, "local[1]") as sc:
        for name in CASES:
            case, before = jobs.CASES[name], spark_itask.stats(sc)
            assert case.job(sc, case.size // 5) == case.expected(case.size // 5), name
            assert spark_itask.stats(sc).bytes_spilled > before.bytes_spilled or name == CASES[-1]
        assert spark_itask.stats(sc).counters["groups on disk"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("conf", [OPERATORS, {**OPERATORS, **ZC}], ids=["alone", "both"])
@pytest.mark.parametrize("name", CASES)
def test_each_job_whole(jobs, name, conf):
    case = jobs.CASES[name]
    with application({**jobs.CAP, **conf}, "local[1]") as sc:
        assert case.job(sc, case.size) == case.expected(case.size)


@pytest.mark.parametrize(
    ("conf", "limit"),
    [
        ({"spark.executor.pyspark.memory": "200m"}, "spark.executor.pyspark.memory"),
        ({"spark.executor.pyspark.memory": "200m", **ZC}, "spark.executor.pyspark.memory"),
        ({"spark.itask.memory": "200m"}, "spark.itask.memory"),
    ],
)
def test_a_combined_value_that_cannot_fit_names_its_key_and_the_limit(conf, limit):
    with application({**OPERATORS, **conf, "spark.log.level": "OFF"}, "local[1]") as sc:
        pairs = sc.range(4000, numSlices=2).map(
            lambda i: ("glutton", [bytes([i % 256]) * 200_000]) if i % 2 else (i, [])
        )
        with pytest.raises(Exception, match=rf"CannotFitError.*'glutton'.*200 MB.*{limit}"):
            pairs.reduceByKey(operator.iadd).count()
        assert pairs.mapValues(len).reduceByKey(operator.add).count() == 2001
