"""Takes over how a DataFrame's rows come to Python: `collect`, `toLocalIterator` and `rdd`.

For the driver. The query, its RDD and its listeners stay Spark's. RowPickler.java takes the place
of the JVM's pickler, and writes pickles that stock can read too.
"""

import functools
import string
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from pyspark.serializers import BatchedSerializer

from _spark_plugin import collector
from _spark_plugin.host.features import CHECKED, Feature, around, at_least, module

_MODULE = "sql.classic.dataframe" if at_least(4, 0) else "sql.dataframe"
_CLASS = f"{_MODULE}:DataFrame"
TO_PYTHON = Feature(
    "rows from a DataFrame",
    "collect and df.rdd convert rows as on stock",
    {
        f"{_CLASS}.collect": "SCCallSiteSync _jdf collectToPython _load_from_socket",
        f"{_CLASS}.toLocalIterator": "_jdf toPythonIterator _local_iterator_from_socket",
        f"{_CLASS}.rdd": "_jdf javaToPython",
        "traceback_utils:SCCallSiteSync.__init__": "_call_site",
    },
    versions=CHECKED,
)
JVM_PICKLER = Feature(
    "the JVM's pickler of rows", "the JVM pickles rows at stock's speed", versions=CHECKED
)

Unpickler = Callable[[Any], Any]
"""From a SparkSession to the serializer that loads its rows, or None to leave them to PySpark."""

_picklers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_compiling = threading.Lock()


def install(unpickler_of: Unpickler) -> None:
    def serializer_of(frame: Any) -> Any:
        # The JVM's batches end at other rows than on stock, and `zip` pairs batches. An unknown
        # batch size makes `zip` batch both sides again.
        unpickler = unpickler_of(frame.sparkSession)
        return unpickler and BatchedSerializer(unpickler, BatchedSerializer.UNKNOWN_BATCH_SIZE)

    TO_PYTHON.install(
        {
            f"{_CLASS}.collect": around(functools.partial(_collect, serializer_of)),
            f"{_CLASS}.toLocalIterator": around(
                functools.partial(_to_local_iterator, serializer_of)
            ),
            f"{_CLASS}.rdd": functools.partial(_rdd, serializer_of),
        }
    )


def _collect(serializer_of: Callable[[Any], Any], stock: Any, self: Any) -> Any:
    if not (serializer := serializer_of(self)):
        return stock(self)
    with _call_site(self, "collect"):
        socket = _jvm_method(self, "collectToPython")()
    loaded = module(_MODULE)._load_from_socket(socket, serializer)
    is_closed_by_us = isinstance(loaded, AbstractContextManager)
    with loaded if is_closed_by_us else nullcontext(loaded) as rows, collector.paused():
        return list(rows)


def _to_local_iterator(
    serializer_of: Callable[[Any], Any], stock: Any, self: Any, prefetchPartitions: bool = False
) -> Any:
    if not (serializer := serializer_of(self)):
        return stock(self, prefetchPartitions)
    with _call_site(self, "toLocalIterator"):
        socket = _jvm_method(self, "toPythonIterator")(prefetchPartitions)
    return module(_MODULE)._local_iterator_from_socket(socket, serializer)


def _rdd(serializer_of: Callable[[Any], Any], stock: Any) -> Any:
    def rdd(self: Any) -> Any:
        if vars(self).get("_lazy_rdd") is not None or not (serializer := serializer_of(self)):
            return stock.__get__(self)
        made = module("rdd").RDD(_jvm_method(self, "javaToPython")(), self._sc, serializer)
        if isinstance(stock, property):  # 3.5
            self._lazy_rdd = made
        return made

    rdd.__doc__ = stock.__doc__
    own = type(stock)(rdd)
    if isinstance(own, functools.cached_property):
        own.__set_name__(object, "rdd")
    return own


def _call_site(frame: Any, action: str) -> Any:
    """Names the job after the user's line in Spark's UI, where PySpark would name this file."""
    site = module("traceback_utils").SCCallSiteSync(frame._sc)
    if site._call_site.startswith(f"__init__ at {__file__}:"):
        user = sys._getframe(2).f_back or sys._getframe(2)  # the caller of `around`'s wrapper
        site._call_site = f"{action} at {user.f_code.co_filename}:{user.f_lineno}"
    return site


def _jvm_method(frame: Any, name: str) -> Any:
    from py4j.java_gateway import JavaObject
    from py4j.protocol import Py4JError

    # Compiled once for each JVM, since Py4J would confuse two classes of the same name.
    with _compiling:
        if (gateway := frame._sc._gateway) not in _picklers and JVM_PICKLER.install():
            try:
                _picklers[gateway] = _compile(gateway.jvm)
            except (Py4JError, module("errors").PySparkException) as error:
                JVM_PICKLER.refuse(f"its JVM cannot compile the pickler: {str(error)[:300]}")
    if not (JVM_PICKLER.install() and isinstance(frame._jdf, JavaObject)):
        return getattr(frame._jdf, name)
    return functools.partial(getattr(_picklers[gateway], name), frame._jdf)


def _compile(jvm: Any) -> Any:
    conf = "dataset.sparkSession().sessionState().conf()"
    text = string.Template(Path(__file__).with_name("RowPickler.java").read_text()).safe_substitute(
        DATASET=f"org.apache.spark.sql{'.classic' * at_least(4, 0)}.Dataset",
        SOURCE="new scala.util.Right(source)" if at_least(4, 0) else "source",
        AS_BYTES=f"{conf}.pysparkBinaryAsBytes()" if at_least(4, 1) else "false",
        TO_JAVA=", asBytes" * at_least(4, 1) + ", scala.Option.empty()" * at_least(4, 3),
    )
    codegen = "org.apache.spark.sql.catalyst.expressions.codegen"
    no_comments = jvm.PythonUtils.toScalaMap({})
    source = getattr(jvm, f"{codegen}.CodeAndComment")(text, no_comments)
    pickler = getattr(jvm, f"{codegen}.CodeGenerator").compile(source)._1()
    pickler.prepare(source)
    return pickler
