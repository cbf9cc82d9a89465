"""A SPARK_HOME whose workers start sooner: Spark's own, with bytecode added to its pyspark.zip.

Python keeps no bytecode for an archive, so every application's daemon would compile PySpark again.
"""

import py_compile
import re
import shutil
import zipfile
from pathlib import Path

ARCHIVE = Path("python/lib/pyspark.zip")
_WORKERS_IMPORT = re.compile(r"pyspark/(?!ml|pandas|pipelines|streaming|.*(connect/|test)).*\.py")


def with_bytecode(directory):
    from pyspark.find_spark_home import _find_spark_home

    real, home = Path(_find_spark_home()), directory / "spark"
    for step in reversed(ARCHIVE.parents):
        (home / step).mkdir()
        for entry in (real / step).iterdir():
            if not ARCHIVE.is_relative_to(step / entry.name):
                (home / step / entry.name).symlink_to(entry)
    with zipfile.ZipFile(shutil.copyfile(real / ARCHIVE, home / ARCHIVE), "a") as archive:
        for name in filter(_WORKERS_IMPORT.fullmatch, archive.namelist()):
            compiled = py_compile.compile(
                archive.extract(name, directory / "sources"),
                directory / "module.pyc",
                str(home / ARCHIVE / name),
                doraise=True,
                invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH,
            )
            archive.write(compiled, f"{name}c")
    return home
