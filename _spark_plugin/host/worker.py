"""The wrapper of PySpark's worker, which sees each task's functions being read.

A *step* is one worker's part in a task attempt: an RDD's pipelined functions, or the UDFs that
Spark evaluates together. Importing this must cost a worker next to nothing.
"""

import copy
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from _spark_plugin.errors import SettingError
from _spark_plugin.host import restart, task
from _spark_plugin.host.features import Feature, Mismatch, module

STEPS = Feature(
    "requeues and UDFs in workers",
    "tasks are not requeued, and UDFs get Spark's own batches",
    {
        "worker:read_command": "serializer",
        "worker:read_udfs": "pickleSer eval_type",
        "worker:read_udtf": "pickleSer eval_type",
        "worker:TaskContext": "",
    },
)
current: "Step | None" = None
"""The latest step, which runs until the next is read."""
_first_attempt: int | None = None


class Command(NamedTuple):
    """What the worker runs: `serializer` writes `function(index, what deserializer reads)`."""

    function: Callable[[int, Any], Any]
    profiler: Any
    deserializer: Any
    serializer: Any


class Step:
    def __init__(
        self, context: Any, eval_type: int, stream: Any, read: Callable[[Any], Any], pickler: Any
    ) -> None:
        self.context, self.eval_type = context, eval_type
        self.arguments: dict[str, Any] = {}
        """Those with which the worker reads it, by name."""
        self.stream = stream
        """The worker's connection to the JVM, for writing."""
        self.functions: list[Any] = []
        """The UDFs, chained ones too, or a UDTF's class."""
        self.is_fresh = _first_attempt == context.taskAttemptId()
        """Whether this worker has run no other task."""
        self.has_failed = self.is_reading = False
        self.replace: Callable[[Any], Any] | None = None
        """Gives what PySpark gets in place of a UDTF's class."""
        self.replace_type: Callable[[Any], Any] | None = None
        """The same for a return type."""
        self.refine: Callable[[Command], Command] | None = None
        """Gives what `read` gives in place of stock's command."""
        self.arrow_state: Any = None
        """What `rows/arrow_udfs.py` keeps for this step. It outlasts `release`."""
        self._read, self._pickler, self._command = read, pickler, None

    def read(self, before_unpickling: Callable[[Any], None] | None = None) -> Command:
        """Has stock read the step. `before_unpickling` gets its first pickle."""
        command = self.stock_command(before_unpickling)
        if type(command) is not tuple or len(command) != len(Command._fields):
            raise Mismatch("its worker reads another shape of command")
        return self.refine(Command(*command)) if self.refine else Command(*command)

    def stock_command(self, before_unpickling: Callable[[Any], None] | None = None) -> Any:
        if self._command is None:
            pickler = self._pickler
            if before_unpickling:
                pickler = _announcing(pickler, before_unpickling)
            self.has_failed = self.is_reading = True
            try:
                self._command = self._read(pickler)
            finally:
                self.is_reading = False
            self.has_failed = False
        return self._command

    def release(self) -> None:
        """Keeps nothing of the task's alive for longer than stock does."""
        del self._read, self._command, self.stream
        self.functions, self.arguments = [], {}
        self.replace = self.replace_type = self.refine = None


def _announcing(pickler: Any, announce: Callable[[Any], None]) -> Any:
    own, waiting = copy.copy(pickler), [announce]

    def loads(data: Any, *args: Any, **kwargs: Any) -> Any:
        if waiting:
            waiting.pop()(data)
        return pickler.loads(data, *args, **kwargs)

    own.loads = loads
    return own


def on_step(run: Callable[[Step], Any]) -> None:
    """`run(step)` gives the command. After an error of its own, the step runs as on stock."""
    wrap = functools.partial(_reading, run)
    wraps = dict.fromkeys(set(STEPS.needs) - {"worker:TaskContext"}, wrap)
    STEPS.install(wraps, quiet=task.ENVIRONMENT not in os.environ)


def _reading(run: Callable[[Step], Any], stock: Any) -> Any:
    parameters = stock.__code__.co_varnames[: stock.__code__.co_argcount]

    @functools.wraps(stock)
    def read(*args: Any, **kwargs: Any) -> Any:
        global current, _first_attempt
        if current and current.is_reading:
            return _noted(current, stock(*args, **kwargs))
        context, caller = module("worker").TaskContext.get(), sys._getframe().f_back
        stream = caller.f_locals.get("outfile") if context and caller else None
        if stream is None or not args:  # another engine runs PySpark's UDFs
            return stock(*args, **kwargs)
        restart.stop_recording()
        if _first_attempt is None:
            _first_attempt = context.taskAttemptId()
        arguments = {**dict(zip(parameters, args, strict=False)), **kwargs}
        eval_type = arguments.get("eval_type", 0)
        step = current = Step(
            context, eval_type, stream, lambda own: stock(own, *args[1:], **kwargs), args[0]
        )
        step.arguments = arguments
        try:
            return _or_stocks(run, step)
        finally:
            step.release()

    return read


def _or_stocks(run: Callable[[Step], Any], step: Step) -> Any:
    try:
        return run(step)
    except Exception as error:
        if step.has_failed or isinstance(error, SettingError):
            raise
        if not isinstance(error, MemoryError):
            # Only an application that uses the plugin is told.
            why = str(error) if isinstance(error, Mismatch) else repr(error)
            STEPS.refuse(why, quiet="spark_itask" not in sys.modules)
    return step.stock_command()


def _noted(step: Step, command: Any) -> Any:
    """`command` is a UDF's function with its return type, or a UDTF's class."""
    if step.eval_type:
        step.functions.append(command[0] if type(command) is tuple else command)
    if step.replace_type and type(command) is tuple:
        return command[0], step.replace_type(command[1])
    return step.replace(command) if step.replace else command


def when_defined(call: Callable[[], None]) -> None:
    """For `python -m pyspark.worker`: calls `call` at the first line of the worker's one task."""
    try:
        worker_util = module("worker_util")
    except ImportError:  # 3.5
        return
    check = worker_util.check_python_version

    def checking(*args: Any, **kwargs: Any) -> Any:
        call()
        return check(*args, **kwargs)

    worker_util.check_python_version = checking
