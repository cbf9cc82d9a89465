"""The serializer's features on a PySpark that is not one of those they were written for."""

import warnings
from types import SimpleNamespace

import pyspark
import pytest

from _spark_plugin.errors import PluginWarning
from _spark_plugin.host import features, worker
from _spark_plugin.host.eval_types import EvalType
from _spark_plugin.host.rows import arrow_udfs, versions
from tests.apart import apart


def features_of(module):
    return [value for value in vars(module).values() if isinstance(value, features.Feature)]


@pytest.mark.parametrize("release", ["4.4.0", "4.10.1", "5.0.0.dev1"])
def test_a_later_minor_counts_as_later(release, monkeypatch):
    monkeypatch.setattr(pyspark.version, "__version__", release)
    assert versions.at_least(4, 3) and not versions.at_least(5, 1)


def test_nothing_of_rows_is_replaced_on_a_later_minor():
    def check():
        import importlib
        import pkgutil

        from _spark_plugin.host import rows

        pyspark.version.__version__ = "4.10.0"
        names = [own.name for own in pkgutil.iter_modules(rows.__path__, f"{rows.__name__}.")]
        found = [own for name in names for own in features_of(importlib.import_module(name))]
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", PluginWarning)
            on = [own.name for own in found if own.install({"sql.types:Row.asDict": pytest.fail})]
        return len(found), on, [str(own.message) for own in warned]

    count, on, (warning,) = apart(check)
    assert count >= 9 and not on and "does not know PySpark 4.10.0" in warning


@pytest.mark.smoke
@pytest.mark.skipif(not versions.at_least(4, 1), reason="these UDFs go through pandas")
def test_another_loop_of_arrow_udfs_is_stocks_and_switches_nothing_else_off(request):
    """It has neither 4.1's attributes nor the closure of later versions."""
    name = "ArrowStreamSerializer" if versions.at_least(4, 2) else "ArrowBatchUDFSerializer"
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
