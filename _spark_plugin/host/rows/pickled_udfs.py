"""Gives pickled `udf`s and UDTFs other converters, in the worker. Their loops stay stock's."""

import copy
from collections.abc import Callable
from typing import Any

from _spark_plugin.host import worker
from _spark_plugin.host.eval_types import EvalType
from _spark_plugin.host.features import CHECKED, Feature, around, module
from _spark_plugin.host.rows.row_types import Convert

PICKLED = Feature(
    "rows of pickled UDFs",
    "pickled UDFs convert rows as on stock",
    {"worker:_parse_datatype_json_string": "", "worker:BatchedSerializer": ""},
    versions=CHECKED,
)


def convert_with(step: worker.Step, unpickler: Any, to_internal: Callable[[Any], Convert]) -> None:
    """Call this before `step.read()`. `unpickler` is the serializer that loads a batch of rows."""

    def converting(return_type: Any) -> Any:
        if not return_type.needConversion() or type(return_type).__module__ != "pyspark.sql.types":
            return return_type
        own = copy.copy(return_type)  # most types have one instance for the whole process
        own.toInternal = to_internal(return_type)
        return own

    if PICKLED.install({"worker:_parse_datatype_json_string": around(_return_type_of_udtf)}):
        reader = module("worker").BatchedSerializer(unpickler)
        step.replace_type = converting
        step.refine = lambda command: command._replace(deserializer=reader)


def _return_type_of_udtf(stock: Any, json: str) -> Any:
    step = worker.current
    if step and step.replace_type and step.eval_type == EvalType.TABLE:
        return step.replace_type(stock(json))
    return stock(json)
