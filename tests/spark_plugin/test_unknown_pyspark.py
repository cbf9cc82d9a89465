"""A later PySpark, made by renaming private names throughout a copy of this one."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyspark
import pytest

from spark_itask.application import application
from tests.apart import apart
from tests.spark_plugin.test_features import job

ROOT, PYSPARK = Path(__file__).parents[2], Path(pyspark.__file__).parent
NAMED_BY_THE_JVM = {"_parse_datatype_json_string", "_create_row_inbound_converter"}
NAMED_TUPLES = {"_fields", "_replace"}
PROGRAM = """
import spark_itask, sys, tests, zc_serializer
from pyspark import SparkConf, SparkContext, cloudpickle
from spark_itask.application import OPERATORS, ZC
from tests.spark_plugin.test_features import job
cloudpickle.register_pickle_by_value(tests)
conf = {"spark.sql.shuffle.partitions": "1", "spark.ui.enabled": "false", **OPERATORS, **ZC}
conf["spark.executorEnv.PYTHONPATH"] = sys.argv[1]
with SparkContext("local[1]", conf=SparkConf().setAll(conf.items())) as sc:
    assert sc.range(1).map(lambda _: __import__("pyspark").__version__).first() == "4.99.0"
    zc_serializer.enable(sc)
    print(job(sc))
    assert str(spark_itask.report(sc))
"""


def private_names():
    """All that the host folder has as an attribute or in a string, and PySpark defines."""
    source = "\n".join(file.read_text() for file in sources(PYSPARK))
    defined = set(re.findall(r"(?:\w\.|def |^)(_[a-z]\w*[^\W_])\b", source, re.MULTILINE))
    used = set()
    for file in (ROOT / "_spark_plugin" / "host").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in (
                "self",
                "sys",
                "os",
            ):
                used.add(node.attr)
            elif isinstance(node, ast.Constant):
                used.update(re.findall(r"\w+", str(node.value)))
    return sorted(used & defined - NAMED_BY_THE_JVM - NAMED_TUPLES)


def sources(package):
    others = {"cloudpickle", "examples", "ml", "mllib", "work"}
    files = package.rglob("*.py")
    return [file for file in files if file.relative_to(package).parts[0] not in others]


def jobs_with_renamed(groups, directory):
    """One JVM serves them all. Its SPARK_HOME has no pyspark.zip, so workers import the copy."""
    copy, home = directory / "pyspark", directory / "home"
    shutil.copytree(PYSPARK, copy, ignore=shutil.ignore_patterns("jars", "*.zip", "work"))
    (copy / "version.py").write_text('__version__ = "4.99.0"')
    home.mkdir()
    for folder in "bin", "jars":
        (home / folder).symlink_to(PYSPARK / folder)
    os.environ["SPARK_HOME"] = str(home)
    with application({"spark.sql.shuffle.partitions": "1"}, "local[1]") as sc:
        expected = str(job(sc, lambda function, **contract: function))
        gateway = sc._gateway.gateway_parameters
    os.environ["PYSPARK_GATEWAY_PORT"] = str(gateway.port)
    os.environ["PYSPARK_GATEWAY_SECRET"] = gateway.auth_token
    os.environ["PYTHONPATH"] = str(directory)
    stock, faults = {file: file.read_text() for file in sources(copy)}, {}
    for names in groups:
        pattern = re.compile(rf"\b({'|'.join(names)})\b")
        for file, text in stock.items():
            if (renamed := pattern.sub(r"\1_renamed", text)) != file.read_text():
                file.write_text(renamed)
        command = [sys.executable, "-c", PROGRAM, str(directory)]
        run = subprocess.run(command, capture_output=True, text=True, timeout=120)
        if (
            run.returncode
            or run.stdout.strip() != expected
            or "does not know PySpark 4.99.0" not in run.stderr
        ):
            faults[" ".join(names)] = run.stderr[-1500:]
    return faults


@pytest.mark.spark
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("together", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_job_gives_stocks_result_with_private_names_renamed(together, tmp_path):
    names = private_names()
    assert {"_conf", "_jrdd", "_wrapped"} <= set(names)
    groups = [names] if together else [[name] for name in names]
    faults = apart(jobs_with_renamed, groups, tmp_path)
    assert not faults, "\n".join(f"== {name}\n{error}" for name, error in faults.items())
