"""What the command and the benchmarks need beside this package, and how to get it."""

import os
import shutil
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


class Refusal(Exception):
    """The command cannot run. The message is one line with the cause and the way out."""

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows in place of the traceback."""
        return [str(self)]


def require(module: str) -> Any:
    """Imports an optional dependency."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise missing(error.name) from None


def missing(package: str) -> Refusal:
    return Refusal(f"{package} is not installed. Run: {sys.executable} -m pip install {package}")


def require_spark() -> None:
    """Takes PySpark from SPARK_HOME if that is set, as spark-submit does."""
    if home := os.environ.get("SPARK_HOME"):
        if not Path(home, "bin", "spark-submit").exists():
            raise Refusal(f"SPARK_HOME is {home}, which holds no Spark. Correct it, or unset it.")
        sys.path[:0] = map(str, Path(home).glob("python/lib/*.zip"))
    require("pyspark")
    if java_home := os.environ.get("JAVA_HOME"):
        if not shutil.which("java", path=os.path.join(java_home, "bin")):
            raise Refusal(f"JAVA_HOME is {java_home}, which has no bin/java. Point it at Java 17.")
    elif not shutil.which("java"):
        raise Refusal("Spark needs Java 17. Install it, as in: apt install openjdk-17-jre-headless")
