"""Replaces methods of RDD, once a process. They act only for a context that has asked for them."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from pyspark import RDD

from _spark_plugin.host import rdds

Replacements = Mapping[str, Callable[..., Any]]
"""By method name. Each gets all arguments, and may return NotImplemented to leave it to stock."""
_contexts: weakref.WeakSet[Any] = weakref.WeakSet()


def install(sc: Any, replacements: Replacements) -> None:
    """Switches the operators on for one context."""
    wraps = {
        f"rdd:RDD.{name}": functools.partial(_dispatching, replacement=replacements[name])
        for name in rdds.REPLACED
    }
    if rdds.OPERATORS.install(wraps):
        _contexts.add(sc)


def is_on(sc: Any) -> bool:
    return sc in _contexts


def _dispatching(stock: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(stock)
    stock_keyfunc = getattr(signature.parameters.get("keyfunc"), "default", None)

    @functools.wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_on(self.ctx):
            try:
                call = signature.bind(self, *args, **kwargs)
            except TypeError:
                return stock(self, *args, **kwargs)
            call.apply_defaults()
            if _is_ordinary(call.arguments):
                if stock_keyfunc and call.arguments["keyfunc"] is stock_keyfunc:
                    call.arguments["keyfunc"] = None
                with rdds.call_site(self.ctx, stock.__name__, __file__):
                    result = replacement(*call.args)
                if result is not NotImplemented:
                    return result
        return stock(self, *args, **kwargs)

    return method


def _is_ordinary(arguments: dict[str, Any]) -> bool:
    """Calls with unusual arguments are left to stock, so they behave or fail as they do there."""
    others = [arguments.get("other", arguments["self"]), *arguments.get("others", ())]
    count = arguments.get("numPartitions")
    functions = ("func", "seqFunc", "combFunc", "createCombiner", "mergeValue", "mergeCombiners")
    return (
        all(isinstance(other, RDD) for other in others)
        and (count is None or (type(count) is int and count > 0))
        and all(callable(arguments.get(name, id)) for name in (*functions, "keyfunc"))
    )
