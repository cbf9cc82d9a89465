"""What ships with PySpark runs unchanged, and gives stock's output."""

import importlib
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest

import zc_serializer
from spark_itask.application import ZC, application

pytestmark = pytest.mark.spark

EXAMPLES = {
    "wordcount": ["mllib/sample_lda_data.txt"],
    "sort": ["mllib/sample_lda_data.txt"],
    "pagerank": ["mllib/pagerank_data.txt", "3"],
    "kmeans": ["mllib/kmeans_data.txt", "2", "0.1"],
}


def outputs(conf, capsys):
    """Each example's lines, and the records that it sent through the exchange space."""
    home = Path(importlib.import_module("pyspark").__file__).parent
    found = {}
    conf = {**conf, "spark.default.parallelism": "2"}  # or the sort has nothing to shuffle
    with application(conf) as sc, mock.patch("pyspark.sql.SparkSession.stop"):
        for name, (data, *arguments) in EXAMPLES.items():
            sent = zc_serializer.stats(sc).exchange_records
            with mock.patch.object(sys, "argv", [name, str(home / "data" / data), *arguments]):
                runpy.run_path(str(home / f"examples/src/main/python/{name}.py"), None, "__main__")
            found[name] = capsys.readouterr().out, zc_serializer.stats(sc).exchange_records - sent
    return found


def test_the_example_programs(capsys):
    stock, ours = outputs({}, capsys), outputs(ZC, capsys)
    for name in EXAMPLES:
        assert ours[name][0] == stock[name][0] != ""
    assert all(sent for _, sent in ours.values())


@pytest.mark.slow
def test_the_examples_in_rdds_docstrings():
    from tests.rdd_doctests import regressions

    seen = []
    assert not regressions(ZC, lambda sc: seen.append(zc_serializer.stats(sc)))
    assert seen[0].exchange_records > 1000
