"""The features on a PySpark that is not one of those they were written for."""

import ast
import dataclasses
import inspect
import re
import warnings
from types import SimpleNamespace

import pyspark
import pytest

from _spark_plugin.errors import PluginWarning
from _spark_plugin.host import (
    broadcasts,
    caches,
    features,
    profiles,
    rdds,
    restart,
    shuffled,
    worker,
    worker_start,
)
from _spark_plugin.host.eval_types import EvalType
from _spark_plugin.host.rows import arrow_udfs
from tests.apart import apart


def features_of(module):
    return [value for value in vars(module).values() if isinstance(value, features.Feature)]


@pytest.mark.parametrize(
    "module", [broadcasts, caches, profiles, rdds, restart, shuffled, worker_start]
)
def test_each_private_name_is_among_the_needs_of_its_module(module):
    theirs = "".join(
        inspect.getsource(features.module(name))
        for name in ("rdd", "context", "broadcast", "resource.profile", "streaming.context")
    )
    private = set(re.findall(r"(?:\.|def |^)(_[a-z]\w*[^\W_])\b", theirs, re.MULTILINE))
    used = set()
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            used.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
            used.update(own.value for own in node.args if isinstance(own, ast.Constant))
    declared = set(re.findall(r"\w+", repr([own.needs for own in features_of(module)])))
    assert "_jrdd" in private and declared and (used & private) - declared == set()


@pytest.mark.parametrize(
    ("feature", "name"),
    [
        (shuffled.SHUFFLES, "rdd:RDD.partitionBy"),
        (caches.CACHES, "rdd:RDD._reserialize"),
        (caches.CACHES, "context:SparkContext.union"),
        (broadcasts.BROADCASTS, "context:SparkContext.broadcast"),
        (broadcasts.CLOSURES, "rdd:_prepare_for_python_RDD"),
        (rdds.OPERATORS, "rdd:RDD.join"),
    ],
)
def test_a_function_with_one_more_parameter_is_not_replaced(feature, name, monkeypatch):
    function = getattr(*features.locate(name))
    more = inspect.Parameter("more", inspect.Parameter.KEYWORD_ONLY, default=None)
    signature = inspect.Signature([*inspect.signature(function).parameters.values(), more])
    monkeypatch.setattr(function, "__signature__", signature, raising=False)
    undecided = dataclasses.replace(feature)
    assert undecided.mismatch() == f"{name.partition(':')[2]} has other parameters"


@pytest.mark.parametrize("release", ["4.4.0", "4.10.1", "5.0.0.dev1"])
def test_a_later_minor_counts_as_later(release, monkeypatch):
    monkeypatch.setattr(pyspark.version, "__version__", release)
    assert features.at_least(4, 3) and not features.at_least(5, 1)


def test_nothing_of_rows_or_restarts_is_replaced_on_a_later_minor():
    def check():
        import importlib
        import pkgutil

        from _spark_plugin.host import rows

        pyspark.version.__version__ = "4.10.0"
        names = [own.name for own in pkgutil.iter_modules(rows.__path__, f"{rows.__name__}.")]
        found = [own for name in names for own in features_of(importlib.import_module(name))]
        found.append(dataclasses.replace(restart.RESTART))
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", PluginWarning)
            on = [own.name for own in found if own.install({"sql.types:Row.asDict": pytest.fail})]
        return len(found), on, [str(own.message) for own in warned]

    count, on, (warning,) = apart(check)
    assert count >= 10 and not on and "does not know PySpark 4.10.0" in warning


@pytest.mark.smoke
@pytest.mark.skipif(not features.at_least(4, 1), reason="these UDFs go through pandas")
def test_another_loop_of_arrow_udfs_is_stocks_and_switches_nothing_else_off(request):
    """It has neither 4.1's attributes nor the closure of later versions."""
    name = "ArrowStreamSerializer" if features.at_least(4, 2) else "ArrowBatchUDFSerializer"
    command = (lambda index, batches: batches), None, type(name, (), {})(), None
    task = SimpleNamespace(taskAttemptId=lambda: 1)

    def read():
        step = worker.Step(task, EvalType.ARROW_BATCHED, None, lambda _: command, None)
        step.arguments["runner_conf"] = SimpleNamespace(use_legacy_pandas_udf_conversion=False)
        arrow_udfs.convert_with(step, None)
        return step.read()

    request.addfinalizer(arrow_udfs.ARROW.undo)
    with pytest.warns(PluginWarning, match="UDFs differ.*convert rows as on stock") as warned:
        assert read() == read() == command
    assert len(warned) == 1
