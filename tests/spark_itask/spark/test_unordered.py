"""What goes by position loses no record, though its input's order depends on the interrupts."""

import gc
import importlib
import subprocess
import sys
import types
import uuid
from collections import Counter

import numpy as np
import pytest

import spark_itask
import zc_serializer.spark.driver
from _spark_plugin.host import unordered
from spark_itask import ITask, interruptible
from spark_itask.application import OPERATORS, ZC, application
from spark_itask.spark import driver
from tests.waiting import eventually

COUNT = 600
MODULE = """
from spark_itask import interruptible

def plain(records):
    return interruptible(list, key=abs)(records)
"""


class Backwards(ITask):
    def initialize(self):
        self.held = []

    def process(self, record):
        self.held.append(record)

    def interrupt(self):
        while self.held:
            self.emit(self.held.pop())

    cleanup = interrupt


def level(rdd):
    return rdd._jrdd.rdd().outputDeterministicLevel().toString()


def force(sc, forced):
    sc.setLocalProperty("spark.itask.forceInterrupts", str(forced).lower())


@pytest.fixture(scope="module", params=[{}, OPERATORS | ZC], ids=["decorator alone", "both"])
def sc(request):
    with application(request.param) as sc:
        assert zc_serializer.spark.driver.is_on(sc) == bool(request.param)
        yield sc


def from_a_module(sc, directory):
    """A plain function, which workers import. Its stage's pickle has nothing of the plugin's."""
    (path := directory / f"steps_{uuid.uuid4().hex}.py").write_text(MODULE)
    sc.addPyFile(str(path))
    importlib.invalidate_caches()
    return importlib.import_module(path.stem).plain


@pytest.mark.spark
@pytest.mark.smoke
@pytest.mark.parametrize(
    "task", [interruptible(list, key=abs), Backwards(), None], ids=["key", "ITask", "imported"]
)
def test_runs_that_are_cut_differently_share_out_the_records(sc, task, tmp_path):
    task = task or from_a_module(sc, tmp_path)
    rdd = sc.range(COUNT, numSlices=1).map(lambda i: i // 2).mapPartitions(task)
    orders, split, dealt = [], [], []
    for index, part in enumerate(rdd.randomSplit([1, 1], seed=7)):
        force(sc, bool(index))
        orders.append(rdd.collect())
        split.append(part.collect())
        for stored in sc._jsc.getPersistentRDDs().values():  # as if its executor were lost
            stored.unpersist(True)
        dealt.append(rdd.repartition(2).glom().collect()[index])
    assert orders[0] != orders[1] and spark_itask.stats(sc).functions["randomSplit"].interrupts
    for first, second in split, dealt:
        assert first and second and Counter(first + second) == Counter(orders[0])


@pytest.mark.spark
def test_records_with_random_values_are_split_without_loss(sc):
    task = interruptible(lambda records: [(uuid.uuid4().hex, n) for n in records], key=abs)
    splits = sc.range(COUNT, numSlices=1).mapPartitions(task).randomSplit([1, 1])
    assert sorted(n for part in splits for _, n in part.collect()) == list(range(COUNT))


@pytest.mark.spark
def test_a_split_and_a_single_partition_keep_the_order(sc):
    force(sc, False)
    task = interruptible(sorted, key=abs, sorted_by=int)
    rdd = sc.range(COUNT, numSlices=1).mapPartitions(task)
    assert all(part.collect() == sorted(part.collect()) for part in rdd.randomSplit([1, 1]))
    assert rdd.repartition(1).collect() == list(range(COUNT))


@pytest.mark.spark
@pytest.mark.smoke
def test_only_what_is_computed_from_such_a_task_is_unordered(sc, tmp_path):
    numbers = sc.parallelize(range(100), 2)
    plain = numbers.mapPartitions(interruptible(list)).repartition(3)
    keyed = numbers.mapPartitions(interruptible(list, key=abs)).repartition(3)
    assert level(keyed) == level(numbers.groupBy(abs).repartition(3)) == "INDETERMINATE"
    assert level(plain) == level(numbers.repartition(3)) == "UNORDERED"
    hidden = np.array([interruptible(list, key=abs)])  # only pickling looks inside
    assert level(numbers.mapPartitions(lambda own: hidden[0](own)).repartition(3)) == level(keyed)
    cached = numbers.mapPartitions(interruptible(list, key=abs)).cache()
    assert level(numbers.union(cached).map(str).repartition(3)) == "INDETERMINATE"
    sc.setCheckpointDir(str(tmp_path))
    saved = numbers.mapPartitions(interruptible(list, key=abs))
    saved.checkpoint()
    assert saved.count() == 100
    assert level(saved.repartition(3)) == "UNORDERED"


@pytest.mark.spark
def test_a_stage_is_known_for_as_long_as_a_lineage_has_it(sc):
    numbers, task = sc.range(4, numSlices=2), interruptible(list, key=abs)
    kept = numbers.mapPartitions(task).cache().coalesce(1)
    for _ in range(2):
        answers = len(unordered._answers)
        dropped = [numbers.map(lambda n: np.sum(n))._jrdd for _ in range(20)]
    stages = unordered._stages[sc]
    most = stages.size()
    assert len(unordered._answers) == answers and most > len(dropped)
    del dropped

    def is_forgotten():
        gc.collect()
        sc._jvm.System.gc()
        return stages.size() <= most - 20

    eventually(is_forgotten)
    assert unordered.is_unordered(kept) and not unordered.is_unordered(numbers)


@pytest.mark.spark
@pytest.mark.parametrize("name", ["interruptible", pytest.param("ITask", marks=pytest.mark.slow)])
def test_pyspark_may_be_imported_after_the_decorator_or_itask(name):
    program = f"""
import sys
from spark_itask import {name}
assert "pyspark" not in sys.modules
import zc_serializer.spark.driver
from pyspark import RDD, SparkContext
from _spark_plugin.host import unordered
with SparkContext("local[1]"):
    assert RDD.coalesce.__wrapped__ and unordered.WATCH.is_on
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_connect_client_has_no_rdd_to_patch(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyspark", types.ModuleType("pyspark"))
    monkeypatch.delitem(sys.modules, "spark_itask.spark.by_position", raising=False)
    monkeypatch.setattr(driver, "_unordered_kinds", [])
    driver.expect_unordered(callable)
    assert "spark_itask.spark.by_position" not in sys.modules
