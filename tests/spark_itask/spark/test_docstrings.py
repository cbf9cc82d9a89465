import pytest

import spark_itask
from spark_itask.application import OPERATORS, ZC
from tests import rdd_doctests

pytestmark = [pytest.mark.spark, pytest.mark.slow]


@pytest.mark.parametrize(
    "conf",
    [OPERATORS, {**OPERATORS, **ZC, "spark.itask.forceInterrupts": "true"}],
    ids=["alone", "interrupted with the serializer"],
)
def test_the_examples_in_the_docstrings_of_rdd(conf):
    seen = []
    assert not rdd_doctests.regressions(conf, lambda sc: seen.append(spark_itask.stats(sc)))
    assert {"reduceByKey", "groupByKey", "join", "sortByKey"} <= set(seen[0].functions)
    assert bool(seen[0].interrupts) == (conf is not OPERATORS)
