"""Records are used where they arrive. Under a hard limit they are copied: test_spark_shuffle.py."""

import sys

import pytest

import zc_serializer
from spark_itask.application import ZC, application

pytestmark = pytest.mark.spark


@pytest.mark.smoke
@pytest.mark.parametrize("route", ["exchange", "inline"])
def test_a_reducer_holds_pairs_with_no_heap_blocks(route):
    def blocks_a_record(records):
        before = sys.getallocatedblocks()
        held = list(records)
        yield (sys.getallocatedblocks() - before) / len(held), len(held)

    with application({**ZC, "spark.zc.route": route}) as sc:
        pairs = sc.range(400_000, numSlices=2).map(lambda i: (f"key{i}", i))
        measured = pairs.partitionBy(2).mapPartitions(blocks_a_record).collect()
        assert getattr(zc_serializer.stats(sc), f"{route}_records") == 400_000
    assert sum(held for _, held in measured) == 400_000
    assert max(blocks for blocks, _ in measured) <= 0.2
