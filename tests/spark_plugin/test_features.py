"""A PySpark that lacks a name: each feature that needs it stays off, with one warning."""

import ast
import operator
import os
import re
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import pyspark
import pytest
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from _spark_plugin.errors import PluginWarning
from _spark_plugin.host import features
from spark_itask import interruptible, stats
from spark_itask.api import udfs
from spark_itask.application import OPERATORS, ZC, application
from tests.apart import apart

ROOT = Path(__file__).parents[2]
NAMES = sorted({name for feature in features.every() for name in feature.needs})
ON_A_LOCAL_MASTER = [name for name in NAMES if not name.startswith(("sql.connect.", "resource."))]
# Stock needs most of these names too, so one is gone only while the gate looks for it.
REMOVING = """
import os
from _spark_plugin.host import features

def mismatch(feature, *args, stock=features.Feature.mismatch):
    name = os.environ.get("REMOVED_NAME")
    if name not in feature.needs:
        return stock(feature, *args)
    owner, attribute = features.locate(name)
    owner = next(own for own in getattr(owner, "__mro__", [owner]) if attribute in vars(own))
    saved = vars(owner)[attribute]
    delattr(owner, attribute)
    try:
        return stock(feature, *args)
    finally:
        setattr(owner, attribute, saved)

features.Feature.mismatch = mismatch
"""


def test_each_removed_name_leaves_its_features_off_with_one_warning():
    def check():
        features.module("worker")
        exec(REMOVING, {})
        for name in NAMES:
            os.environ["REMOVED_NAME"] = name
            needing = [feature for feature in features.every() if name in feature.needs]
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("ignore")
                warnings.simplefilter("always", PluginWarning)
                for feature in needing:
                    feature.undo()
                    assert not any(feature.install({name: pytest.fail}) for _ in range(2))
            assert [own.category for own in warned] == [PluginWarning], name
            assert name.partition(":")[2].partition(".")[0] in str(warned[0].message)
            for feature in needing:
                feature.undo()
        return len(NAMES)

    assert apart(check) > 50


def decorated_udfs(frame, decorate):
    """None has type hints, which would tell its kind."""
    columns = [
        F.pandas_udf(decorate(lambda x: 2 * x), "long")("id"),
        decorate(F.pandas_udf(lambda x: x + 1, "long"))("id"),
        F.udf(decorate(lambda values: values[::-1]), "array<long>", useArrow=True)(F.array("id")),
        F.udf(decorate(lambda n: -n), "long", useArrow=True)("id"),
        F.pandas_udf(decorate(lambda xs: (3 * x for x in xs)), "long", 204)("id"),
    ]
    total = F.pandas_udf(decorate(lambda x: x.sum(), combine=operator.add), "long", 202)
    groups = frame.groupBy(F.col("id") % 2)
    results = (
        frame.select(*columns),
        frame.mapInPandas(decorate(lambda frames: frames), "id long"),
        groups.applyInPandas(decorate(lambda group: group), "id long"),
        groups.agg(total("id")),
    )
    return [sorted(map(tuple, result.collect())) for result in results]


def job(sc, decorate=interruptible):
    """Uses every feature."""
    table = sc.broadcast(list(range(100_000)))
    pairs = sc.range(200, numSlices=2).map(lambda n: (n % 7, table.value[n])).cache()
    keyed = pairs.mapPartitions(decorate(sorted, key=operator.itemgetter(0))).repartition(3)
    sums = keyed.reduceByKey(operator.add).join(pairs.groupByKey().mapValues(len)).sortByKey()
    frame = SparkSession(sc).range(9, numPartitions=1)
    groups = frame.groupBy("id")
    grouped = groups.applyInPandas(lambda group: group, "id long")
    largest = groups.agg(F.pandas_udf(lambda x: x.max(), "long", 202)("id"))
    texts = [F.udf(str, useArrow=arrow)("id") for arrow in (False, True)]
    rows = frame.select(*texts).rdd.toDF(["a", "b"])
    results = [sorted(result.collect()) for result in (sums, grouped, largest, rows)]
    return results, decorated_udfs(frame, decorate)


@contextmanager
def removed(name):
    """Every feature decides again. Gives the plugin's warnings."""
    os.environ["REMOVED_NAME"] = name
    for feature in reversed(features.every()):
        feature.undo()
    udfs.expect_udfs.cache_clear()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", PluginWarning)
        yield warned


def jobs_without(names, directory):
    exec(REMOVING, {})
    (directory / "sitecustomize.py").write_text(REMOVING)
    conf = {"spark.sql.shuffle.partitions": "1", "spark.executorEnv.PYTHONPATH": str(directory)}
    with application(conf, "local[1]") as sc:
        expected = job(sc, lambda function, **contract: function)
    from _spark_itask_hook import driver

    for name in names:
        conf["spark.executorEnv.REMOVED_NAME"] = name
        with removed(name) as warned:
            driver.install()
            with application({**conf, **OPERATORS, **ZC}, "local[1]") as sc:
                assert job(sc) == expected, name
                stats(sc)
        in_driver = sum(own.category is PluginWarning for own in warned)
        print(f"\nREMOVED {name} {in_driver}", file=sys.stderr, flush=True)


@pytest.mark.spark
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "names",
    [
        pytest.param(
            ["rdd:RDD._is_barrier", "sql.udf:UserDefinedFunction._wrapped", "worker:read_udtf"],
            id="some",
        ),
        pytest.param(ON_A_LOCAL_MASTER, marks=pytest.mark.slow, id="all"),
    ],
)
def test_a_job_gives_stocks_result_without_each_name(names, tmp_path, capfd):
    apart(jobs_without, names, tmp_path)
    logs = re.findall(r"(.*?)\nREMOVED (\S+) (\d)\n", capfd.readouterr().err, re.DOTALL)
    assert [name for _, name, _ in logs] == names
    # Each worker warns for itself, in the executor's log.
    warned = {name: int(count) or int("does not know PySpark" in log) for log, name, count in logs}
    assert {name: count for name, count in warned.items() if count != 1} == {}


def connect_jobs_without(names):
    exec(REMOVING, {})
    os.environ["PYSPARK_PYTHON"] = sys.executable
    spark = (
        SparkSession.builder.remote("local[1]").config("spark.ui.enabled", "false").getOrCreate()
    )
    frame = spark.range(9, numPartitions=1)
    expected = decorated_udfs(frame, lambda function, **contract: function)
    for name in names:
        with removed(name) as warned:
            assert decorated_udfs(frame, interruptible) == expected, name
        assert sum(own.category is PluginWarning for own in warned) == 1, name
    spark.stop()
    return len(names)


@pytest.mark.spark
@pytest.mark.slow
def test_a_connect_job_gives_stocks_result_without_each_name():
    assert apart(connect_jobs_without, [name for name in NAMES if ".connect." in name]) == 2


@pytest.mark.smoke
@pytest.mark.spark
def test_every_feature_fits_this_pyspark():
    with application():
        off = {feature.name: feature.mismatch() for feature in features.every()}
    if subprocess.run([sys.executable, "-c", "import grpc_status"], capture_output=True).returncode:
        del off["the decorator under Spark Connect"]
    assert not any(off.values()), off


def test_only_the_host_folder_uses_pysparks_private_names():
    source = "\n".join(
        file.read_text()
        for pattern in ("*.py", "core/*.py", "sql/udf.py", "streaming/*.py")
        for file in Path(pyspark.__file__).parent.glob(pattern)
    )
    private = set(re.findall(r"(?:self\.|def |^)(_[a-z]\w*[^\W_])\b", source, re.MULTILINE))
    private -= {"_name", "_file", "_source", "_options"}  # our own classes have these too
    public = r"pyspark(\.(serializers|resultiterable|sql(\.functions|\.types|\.pandas\.types)?))?"
    assert {"_jrdd", "_conf", "_accumulatorRegistry"} <= private
    uses = []
    for tree in ("_spark_itask_hook", "_spark_plugin", "spark_itask", "zc_serializer"):
        for file in (ROOT / tree).rglob("*.py"):
            for node in () if "host" in file.parts else ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                    used = [node.attr] * (node.attr in private)
                elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
                    used = [a.value for a in node.args if getattr(a, "value", None) in private]
                elif isinstance(node, ast.ImportFrom) and node.module.startswith("pyspark"):
                    is_public = re.fullmatch(public, node.module)
                    used = [n.name for n in node.names if n.name[0] == "_" or not is_public]
                elif isinstance(node, ast.ImportFrom) and node.module.endswith("host.features"):
                    used = [n.name for n in node.names if n.name in ("module", "locate")]
                else:
                    continue
                uses += [f"{file.relative_to(ROOT)}: {name}" for name in used]
    assert not uses
