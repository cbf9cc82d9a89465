"""@interruptible: runs an ordinary function of an iterator as an ITask."""

import functools
import inspect
import pkgutil
import sys
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Set
from contextlib import ExitStack
from itertools import chain, islice
from types import MethodType
from typing import Any, Literal, overload

from _spark_plugin.host.eval_types import EvalType, Form
from _spark_plugin.host.udfs import is_creation_unseen, is_udf, with_function
from _spark_plugin.version import with_version_check
from spark_itask import kernel
from spark_itask.api import udfs
from spark_itask.api.options import Options
from spark_itask.api.running import batch_size, set_up, under_contract
from spark_itask.contracts.calls import Call
from spark_itask.contracts.outputs import Outputs
from spark_itask.contracts.records import Records, Selector, columns
from spark_itask.contracts.reuse import safe_to_hold
from spark_itask.errors import brief
from spark_itask.runtime.record_format import is_column, is_frame
from spark_itask.runtime.scale_loop import ScaleLoop, Slice
from spark_itask.spark.driver import TaskConfig, expect_unordered
from spark_itask.spark.executor import current_task


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name: str = getattr(function, "__qualname__", type(function).__qualname__)
    name = name.rpartition("<locals>.")[2]
    if name == "<lambda>" and (code := getattr(inspect.unwrap(function), "__code__", None)):
        return f"<lambda at line {code.co_firstlineno}>"
    return name


def _import_path(decorated: "Interruptible") -> str | None:
    """Where a worker finds it, if cloudpickle would send a plain function there by name."""
    module, name = decorated.__module__, decorated.__qualname__
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is not decorated or module == "__main__":
        return None
    for pickler in filter(None, map(sys.modules.get, ("pyspark.cloudpickle", "cloudpickle"))):
        registered: set[str] = getattr(pickler, "list_registry_pickle_by_value", set)()
        if any(f"{module}.".startswith(f"{package}.") for package in registered):
            return None
    return f"{module}:{name}"


def _within(exits: ExitStack, outputs: Iterator[Any]) -> Iterator[Any]:
    with exits:
        yield from outputs


class _Several:
    """What a function returns that gave a value, and not records, from each of several calls."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<{self._name} was called on several slices; yield its result and use combine=>"

    def __iter__(self) -> Iterator[Any]:
        raise TypeError(f"{self._name} must return an iterable or yield its records.")


class Interruptible:
    """A decorated function. Pickling it picks up the application's settings and counters."""

    _itask_decorated = True
    _may_be_a_udf = False
    """True if the driver could not have adapted it, so that it may get a UDF's arguments."""

    def __init__(self, function: Callable[..., Any], options: Options, identity: str) -> None:
        if not callable(function):
            raise TypeError(
                f"@interruptible takes a function, not {brief(function)}. Options go by name, as "
                "in @interruptible(merge=operator.add)."
            )
        self._function, self._options, self._identity = function, options, identity
        self._name = self.__name__ = self.__qualname__ = _name_of(function)
        functools.update_wrapper(self, function, updated=())
        udfs.expect_udfs()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy would bring copies of its module's globals, such as a lock or a loaded model.
        task_config = TaskConfig(ordered=self._options.key is None)
        state = {"_may_be_a_udf": is_creation_unseen()}
        if path := _import_path(self):
            return *with_version_check(pkgutil.resolve_name, path, after=task_config), state
        arguments = self._function, self._options, self._identity
        return *with_version_check(Interruptible, *arguments, after=task_config), state

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    @property
    def __signature__(self) -> inspect.Signature:
        """PySpark asks `inspect`, which takes an object with `__get__` for a built-in."""
        try:
            return udfs.without_setup(self._function, self._options)
        except ValueError:
            return inspect.signature(self.__call__)

    def __repr__(self) -> str:
        return f"<interruptible {self._name}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_given_a_batch(args):
            with ExitStack() as exits:
                extra = set_up(self._options, self._identity, exits)
                result = self._function(*args, *extra, **kwargs)
                is_lazy = extra and isinstance(result, Iterator)
                return _within(exits.pop_all(), result) if is_lazy else result
        if not current_task().settings.enabled:
            return self.plain(*args, **kwargs)
        return _Run(self, args, kwargs, interruptible=True).start()

    def _is_given_a_batch(self, args: tuple[Any, ...]) -> bool:
        """Whether a UDF's function is called directly. Without a hint, a column is records."""
        if any(isinstance(value, Iterator) for value in args):
            return False
        if self._may_be_a_udf or any(map(is_frame, args)):
            return True
        return (
            any(map(is_column, args))
            and (udfs.hinted_type(self) or EvalType.UNKNOWN).form is Form.SCALAR
        )

    def plain(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the function once, on the whole partition."""
        if self._options.setup is None:
            return self._function(*args, **kwargs)
        return _Run(self, args, kwargs, interruptible=False).start()


class _Run:
    """One partition's way through a decorated function."""

    def __init__(
        self,
        decorated: Interruptible,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        interruptible: bool,
    ) -> None:
        self._decorated, self._options = decorated, decorated._options
        self._args, self._kwargs = list(args), kwargs
        self.loop: ScaleLoop | None = None
        if interruptible:
            most = self._options.max_records
            self.loop = ScaleLoop(decorated._name, current_task(), max_records=most)
        self._values: list[Any] = []

    def start(self) -> Any:
        output = kernel.OutputIterator(self._outputs(), self.loop)
        # Anything but a generator does its work when it is called, and may return nothing.
        if inspect.isgeneratorfunction(self._decorated._function) or output.prime():
            return output
        if len(self._values) > 1:
            return _Several(self._decorated._name)
        return self._values[0] if self._values else None

    def _outputs(self) -> Generator[Iterable[Any], None, None]:
        with ExitStack() as exits:
            if self.loop is None:
                extra = self._set_up(exits)
                yield from self._iterables(
                    iter([self._decorated._function(*self._args, *extra, **self._kwargs)])
                )
                return
            at = self._find_records()
            records, self._args[at] = self._args[at], None
            loop = exits.enter_context(self.loop)
            with loop.budget.naming(lambda: "the value of setup="):
                after = [*self._args[at + 1 :], *self._set_up(exits)]
            if self._options.setup:
                loop.budget.admit()
            call = Call(self._decorated._function, self._args[:at], after, self._kwargs)
            yield from self._under_contract(loop, call, records)

    def _under_contract(self, loop: ScaleLoop, call: Call, records: Iterable[Any]) -> Outputs:
        options = self._options
        if options.key is not None or options.replay:
            records = safe_to_hold(loop, records)
        format, records = self._format_of(loop, records)
        loop.read_as(format, None if type(format) is Records else batch_size(options))
        return under_contract(loop, options, call, format, records, self._iterables)

    def _format_of(self, loop: ScaleLoop, records: Iterable[Any]) -> tuple[Records, Iterable[Any]]:
        """Batches, if the task or the options say so. It also gives all the records again."""
        selectors = self._options.key, self._options.boundary, self._options.sorted_by
        if not (loop.task.tabular or any(map(columns, selectors))):
            return Records(), records
        source = iter(records)
        head = list(islice(source, 1))
        if not any(map(is_frame, head)):  # a DataFrame's task may call an ITask on other things
            return Records(), chain(iter(head), source)
        from spark_itask.contracts.frames import Batches

        return Batches(loop.name), chain(iter(head), source)

    def _iterables(self, results: Iterator[Any]) -> Outputs:
        """Leaves out the results that are not records, which foreachPartition ignores."""
        options, gave_records = self._options, False
        needs_records = bool(options.merge or options.combine or options.sorted_by)
        for result in results:
            if isinstance(result, Iterable) or hasattr(result, "__getitem__"):
                gave_records = True
                holder = [result]
                del result
                yield holder.pop()
            elif result is not None:
                self._values[1:] = [result]
            if self._values and (gave_records or needs_records):
                raise TypeError(
                    f"{self._decorated._name} must return an iterable or yield its records, but "
                    f"it returned {brief(self._values[-1])}."
                )

    def _find_records(self) -> int:
        """Which argument is the partition. A partial or a method may put others around it."""
        candidates = [
            at
            for at, value in enumerate(self._args)
            if isinstance(value, Iterable) and not isinstance(value, (str, bytes))
        ]
        for unlikely in (
            lambda v: not isinstance(v, Iterator),
            lambda v: isinstance(v, (Mapping, Set)),
        ):
            if likely := [at for at in candidates if not unlikely(self._args[at])]:
                candidates = likely
        name = self._decorated._name
        if len(candidates) != 1:
            raise TypeError(
                f"{name} needs its records as one positional argument, and as the only iterator "
                "among them. Pass iter(records), and pass other iterators by keyword. For "
                "mapPartitionsWithIndex, use indexed=True."
            )
        if self._options.indexed and candidates[0] == 0:
            raise TypeError(
                f"{name} has indexed=True, so it takes (index, records). Use it with "
                "mapPartitionsWithIndex."
            )
        return candidates[0]

    def _set_up(self, exits: ExitStack) -> list[Any]:
        return set_up(self._options, self._decorated._identity, exits)


def current_slice() -> Slice:
    """Which part of the partition the running call has. Outside an ITask, the whole of it."""
    loop: ScaleLoop | None = kernel.current_owner()
    return loop.slice if loop else Slice()


@overload
def interruptible(function: Callable[..., Any], /, **options: Any) -> Interruptible: ...


@overload
def interruptible(
    *,
    merge: Callable[[Any, Any], Any] | None = None,
    combine: Callable[[Any, Any], Any] | None = None,
    sorted_by: Selector | None = None,
    reverse: bool = False,
    key: Selector | None = None,
    boundary: Selector | None = None,
    setup: Callable[[], Any] | None = None,
    setup_scope: Literal["task", "worker"] = "task",
    indexed: bool = False,
    replay: bool = False,
    max_records: int | None = None,
) -> Callable[[Callable[..., Any]], Interruptible]: ...


def interruptible(  # type: ignore[misc]
    function: Callable[..., Any] | None = None,
    /,
    *,
    merge: Callable[[Any, Any], Any] | None = None,
    combine: Callable[[Any, Any], Any] | None = None,
    sorted_by: Selector | None = None,
    reverse: bool = False,
    key: Selector | None = None,
    boundary: Selector | None = None,
    setup: Callable[[], Any] | None = None,
    setup_scope: Literal["task", "worker"] = "task",
    indexed: bool = False,
    replay: bool = False,
    max_records: int | None = None,
) -> Any:
    """Lets a partition function survive memory pressure, by calling it on slices of its input.

    With no option you promise that it may be called on consecutive slices, and their outputs
    follow one another. Large partitions are cut even when memory is plentiful. `check` tests a
    promise on a sample.

    merge: outputs are (key, value) pairs, and this associative function merges a key's values.
    combine: each call yields one summary, and this associative function joins two.
    sorted_by: outputs come sorted by this key, descending with `reverse`.
    key: records with different keys don't affect each other. One call gets all those of a key.
    boundary: neighbours with the same value belong together. Cuts fall only where it changes.
    setup: runs once a task, or once a worker with setup_scope="worker". Its value is the
        function's last argument. A task's context manager is exited when the task ends.
    indexed: the function takes (index, iterator), for mapPartitionsWithIndex.
    replay: the function has no side effects, so a call may be aborted and run on less input.
    max_records: no call gets more records, or rows of a DataFrame, than this.

    On DataFrames the first call gets a few rows, and `sorted_by`, `key` and `boundary` take column
    names. It goes on either side of `pandas_udf`. For `applyInPandas` and `applyInArrow`, the
    slices are those of each group, and `combine` joins the tables that two calls return. For an
    aggregate UDF it joins their values.
    """
    contract = merge, combine, sorted_by, reverse, key, boundary
    options = Options(*contract, setup, setup_scope, indexed, replay, max_records)

    def decorate(function: Any) -> Any:
        if not is_udf(function):
            return Interruptible(function, options, uuid.uuid4().hex)
        parts = udfs.parts_of(function.func)
        decorated = decorate(parts[1] if parts else function.func)
        if not is_creation_unseen():
            return with_function(function, decorated)
        if setup:
            raise TypeError(
                f"On this PySpark, {decorated._name} can have setup= only if @interruptible is "
                "below the decorator that makes it a UDF. Swap the two."
            )
        return function

    return decorate if function is None else decorate(function)


def _may_have_key(value: Any) -> bool:
    """A task that applies the decorator itself may give it any option."""
    return value.key is not None if type(value) is Options else value is interruptible


expect_unordered(_may_have_key)
