import os
import re
import socket
import subprocess
import sys
import time
import warnings
import zipfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from _spark_plugin import settings
from tests.spark_itask.cli.command import spark_itask

ROOT = Path(__file__).parents[1]
CONF = ROOT / "jars-free-conf"
OURS = ("spark.zc.", "spark.itask.", "spark.python.serializer")


@pytest.fixture(scope="module")
def spark_home():
    return Path(pytest.importorskip("pyspark").__file__).parent


@pytest.fixture(scope="module")
def sparks_keys(spark_home):
    """The names in the classes that declare Spark's settings."""
    keys = {"spark.master"}
    for part in ("core", "kubernetes", "yarn"):
        for jar in map(zipfile.ZipFile, spark_home.glob(f"jars/spark-{part}_*.jar")):
            with jar:
                for name in jar.namelist():
                    if re.search(r"/config/|/Config\$", name):
                        keys.update(re.findall(r"spark\.[\w.]+", jar.read(name).decode("latin-1")))
    return keys


@pytest.mark.parametrize("name", ["local", "standalone", "yarn", "kubernetes"])
def test_every_key_exists(name, sparks_keys):
    text = (CONF / f"{name}.conf").read_text()
    conf = dict(re.findall(r"^(?:# )?(spark\.\S+)  +(\S+)$", text, re.MULTILINE))
    assert conf["spark.python.serializer"] == "zc_serializer.ZCSerializer"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        settings.check(conf, "spark.zc.")
        settings.check(conf, "spark.itask.")
    assert settings.Settings.read(conf).operators
    named = set(re.findall(r"\bspark\.[\w.]*\w", text))
    assert {key for key in named if not key.startswith(OURS)} <= sparks_keys


@pytest.mark.spark
@pytest.mark.slow
def test_local(monkeypatch):
    monkeypatch.delenv("SPARK_HOME")  # as after pip install
    done = spark_itask("doctor", "--properties-file", CONF / "local.conf")
    assert done.returncode == 0, done
    assert re.search(r"serializer +on\n.*route +exchange", done.stdout, re.DOTALL)


@pytest.fixture
def standalone(spark_home, tmp_path):
    """The address of a master that has two workers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {
        **os.environ,
        "SPARK_HOME": str(spark_home),
        "SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false",
    }

    def start(name, role, *options, ready):
        command = [spark_home / "bin/spark-class", f"org.apache.spark.deploy.{role}"]
        command += ["--host", "127.0.0.1", "--webui-port", "0", *options]
        with (log := tmp_path / f"{name}.log").open("w") as out:
            process = psutil.Popen(command, env=environment, stdout=out, stderr=out)
        stack.callback(process.wait)
        stack.callback(process.terminate)
        while ready not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)

    with ExitStack() as stack:
        master = f"spark://127.0.0.1:{port}"
        start("master", "master.Master", "--port", str(port), ready="elected leader")
        for name in "ab":
            options = "--cores", "1", "--memory", "2g", "--work-dir", tmp_path / name, master
            start(name, "worker.Worker", *options, ready="Successfully registered")
        yield master


@pytest.mark.slow
@pytest.mark.spark
def test_standalone_with_a_packed_environment(standalone, tmp_path):
    """Downloads the dependencies."""
    archive = tmp_path / "environment.tar.gz"
    pack = [CONF / "pack-environment", archive, ROOT]
    packed = subprocess.check_output(pack, env={**os.environ, "PYTHON": sys.executable}, text=True)
    options = "--properties-file", CONF / "standalone.conf", "--master", standalone
    done = spark_itask("doctor", *options, *packed.split())
    assert done.returncode == 0, done
    for line in (r"python .*/environment/bin/python", "2 GB, from spark.itask", r"reaches \S+:732"):
        assert len(re.findall(line, done.stdout)) == 2, done.stdout
