"""Runs the examples in the docstrings of the installed PySpark's RDD."""

import doctest
import sys
import tempfile
from contextlib import suppress

from pyspark import RDD

from spark_itask.application import application


def failures(conf=None, names=None, observe=lambda sc: None):
    """The methods whose examples fail under these settings. `observe(sc)` runs at the end."""
    module, failed = sys.modules[RDD.__module__], set()
    with tempfile.TemporaryDirectory() as directory, application(conf, "local[4]") as sc:
        sc.setCheckpointDir(directory)
        # As PySpark's own runner does: the examples' functions travel by value.
        scope = {**vars(module), "sc": sc, "__name__": "__main__"}
        with suppress(ImportError):
            scope["spark"] = __import__("pyspark.sql").sql.SparkSession(sc)
        for test in doctest.DocTestFinder().find(RDD, globs=scope):
            name = test.name.removeprefix("RDD.")
            if test.examples and (names is None or name in names):
                runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
                if runner.run(test).failed:
                    failed.add(name)
        observe(sc)
    return failed


def regressions(conf, observe=lambda sc: None):
    """The methods whose examples pass on stock and fail under these settings."""
    failed = failures(conf, observe=observe)
    return failed and failed - failures(names=failed)
