"""Keeps a UDTF's rows on disk, where stock holds all that one call of `eval` yields.

The JVM joins each frame of results to the next input row. So one call's rows must go as one
frame, which is then written from the disk. Only the last input row's can go as several.

PySpark still checks and converts every row: each part of a long result passes through a second
run of the step, as if `terminate` had yielded it.
"""

import functools
import inspect
import io
import pickle
import struct
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

from _spark_plugin.host import udfs
from _spark_plugin.host.eval_types import EvalType
from _spark_plugin.host.worker import Command
from spark_itask import kernel
from spark_itask.errors import CannotFitError
from spark_itask.runtime.task import Task

PART = 4 << 20
"""The weight of the rows that are in memory together."""
INPUT_ROWS = 64
_ROWS = Iterator, list, tuple  # PySpark 3.5 also takes a DataFrame, or a dict of columns
LARGEST_FRAME = (1 << 31) - (1 << 20)


class _PickledFrames:
    """A frame is the pickle of a list that holds one tuple of rows."""

    def __init__(self, serializer: Any) -> None:
        self._pickler = udfs.unbatched(serializer)

    def encode(self, rows: tuple[Any, ...]) -> bytes:
        """Pickle opcodes that push the rows. They may share memo slots, which each sets first."""
        file = io.BytesIO()
        for row in rows:
            file.write(pickle.dumps(row, 3)[2:-1])
        return file.getvalue()

    def send(self, rows: tuple[Any, ...], stream: IO[bytes]) -> None:
        self._pickler.dump_stream([[rows]], stream)

    def send_joined(self, parts: Callable[[], Iterable[bytes]], stream: IO[bytes]) -> None:
        head, tail = b"\x80\x03](", b"ta."
        stream.write(struct.pack("!i", len(head + tail) + sum(map(len, parts()))))
        stream.writelines(chain([head], parts(), [tail]))

    def end(self, stream: IO[bytes]) -> None:
        pass


class _ArrowFrames:
    """A frame is one batch of an Arrow stream."""

    def __init__(self, serializer: Any, directory: str) -> None:
        self._serializer, self._directory = serializer, directory
        self._schema: Any = None
        self._started = False

    def encode(self, output: Any) -> bytes:
        batch = udfs.as_batch(self._serializer, output)
        self._schema = self._schema or batch.schema
        message: bytes = batch.serialize().to_pybytes()
        return message

    def send(self, output: Any, stream: IO[bytes]) -> None:
        self.send_joined(lambda: [self.encode(output)], stream)

    def send_joined(self, parts: Callable[[], Iterable[bytes]], stream: IO[bytes]) -> None:
        from spark_itask.spark.sql.joined_batch import write_joined

        messages = iter(parts())
        first = list(islice(messages, 2))
        if not self._started:
            udfs.start_arrow_stream(stream)
            stream.write(self._schema.serialize())
            self._started = True
        if len(first) == 1:
            stream.write(first[0])
            return
        with tempfile.TemporaryFile(dir=self._directory) as scratch:
            write_joined(self._schema, chain(first, messages), scratch, stream)

    def end(self, stream: IO[bytes]) -> None:
        if self._started:
            stream.write(struct.pack("<ii", -1, 0))


class SpooledUdtf:
    def __init__(self, task: Task, narrow: Callable[[int, int], int]) -> None:
        self._task, self._narrow = task, narrow
        self._frames: _PickledFrames | _ArrowFrames
        self._evaluate: Callable[[Iterable[Any]], Iterator[Any]] | None = None
        self._part: Iterator[Any] | None = None  # during the second run
        self._weight = 0  # of the rows that PySpark holds for the present frame
        self._spool: IO[bytes] | None = None
        self._lengths: list[int] = []  # of the parts in the spool
        self._ahead: deque[Any] = deque()
        self._read = self._answered = 0
        self._name = ""

    def handler(self, user_class: Any) -> Any:
        """Wraps the user's class. A subclass would also catch the user's own calls of `eval`."""
        if not isinstance(user_class, type):
            return user_class
        spooled, self._name = self, user_class.__name__

        class Handler:
            __signature__ = None

            def __init__(self, *args: Any) -> None:
                self._udtf = udtf = user_class(*args)
                if callable(getattr(udtf, "eval", None)):
                    self.eval = spooled._limited(udtf.eval)

            def terminate(self) -> Any:
                if spooled._part is not None:
                    return spooled._part
                if type(sys.exc_info()[1]).__name__ == "SkipRestOfInputTableException":
                    spooled._forget()  # as stock forgets the rows of the call that raised it
                own = getattr(self._udtf, "terminate", None)
                return own and spooled._limited(own)()

            def cleanup(self) -> None:
                if spooled._part is None and hasattr(self._udtf, "cleanup"):
                    self._udtf.cleanup()

        # PySpark counts the constructor's parameters, to see whether it takes an AnalyzeResult.
        names = inspect.getfullargspec(user_class).args
        parameter = functools.partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_ONLY)
        Handler.__signature__ = inspect.Signature(list(map(parameter, names)))  # type: ignore[assignment]
        return Handler

    def command(self, command: Command, kind: EvalType) -> Command:
        if kind.frames:
            self._frames = _ArrowFrames(command.serializer, self._task.directories[0])
            command = udfs.on_batches(command, self._on_batches)
        else:
            self._frames, stock = _PickledFrames(command.serializer), command.function
            command = command._replace(
                function=lambda index, rows: self._run(functools.partial(stock, index), rows)
            )
        return udfs.written_by(command, self._write)

    def _on_batches(self, evaluate: udfs.Evaluate, batches: Iterable[Any]) -> Iterator[Any]:
        from spark_itask.contracts.frames import rows_between

        def pieces(batch: Any) -> Iterator[Any]:
            step = INPUT_ROWS if batch.num_columns else max(len(batch), 1)
            return (rows_between(batch, at, at + step) for at in range(0, len(batch), step))

        return self._run(evaluate, chain.from_iterable(map(pieces, batches)), len)

    def _run(
        self, evaluate: Any, inputs: Iterable[Any], rows_in: Callable[[Any], int] = lambda _: 1
    ) -> Iterator[Any]:
        self._evaluate, self._inputs = evaluate, iter(inputs)

        def counted() -> Iterator[Any]:
            while self._has_input():
                self._read += rows_in(self._ahead[0])
                yield self._ahead.popleft()

        outputs: Iterator[Any] = evaluate(counted())
        return outputs

    def _has_input(self) -> bool:
        self._ahead.extend(islice(self._inputs, 1 - len(self._ahead)))
        return bool(self._ahead)

    def _limited(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def limited(*args: Any, **kwargs: Any) -> Any:
            self._narrow(self._answered, 1)
            rows = method(*args, **kwargs)
            if self._evaluate and isinstance(rows, Iterable if self._lengths else _ROWS):
                return self._head_of(iter(rows))
            return rows

        return limited

    def _head_of(self, rows: Iterator[Any]) -> Iterator[Any]:
        """Yields rows to PySpark up to the weight PART, and writes the rest to the spool."""
        if not self._lengths:
            yield from self._within_part(rows)
        for first in rows if self._lengths or self._weight > PART else ():
            self._spool_part(chain([first], rows))

    def _within_part(self, rows: Iterator[Any]) -> Iterator[Any]:
        for row in rows:
            self._weight += kernel.weigh(row)
            yield row
            if self._weight > PART:
                return

    def _spool_part(self, rows: Iterator[Any]) -> None:
        raised: list[Exception] = []

        def part() -> Iterator[Any]:
            try:
                yield from self._within_part(rows)
            except Exception as error:  # raised below, in the real call, where PySpark handles it
                raised.append(error)

        assert self._evaluate
        self._part, self._weight = part(), 0
        try:
            (output,) = self._evaluate(iter(()))
        finally:
            self._part = None
        self._spool = self._spool or tempfile.TemporaryFile(dir=self._task.directories[0])  # noqa: SIM115
        self._lengths.append(self._spool.write(self._frames.encode(output)))
        if raised:
            raise raised.pop()

    def _write(self, outputs: Iterable[Any], stream: IO[bytes]) -> None:
        try:
            for output in outputs:
                self._answered += 1
                if self._lengths:
                    self._send_spooled(self._frames.encode(output), stream)
                else:
                    self._frames.send(output, stream)
                self._forget()
                self._narrow(self._answered, 0)
        finally:
            self._frames.end(stream)

    def _send_spooled(self, head: bytes, stream: IO[bytes]) -> None:
        def parts() -> Iterator[bytes]:
            assert self._spool
            self._spool.seek(0)
            return chain([head], map(self._spool.read, self._lengths))

        self._task.report_spill(size := sum(self._lengths), size)
        self._task.count(self._name, "spills")
        self._task.count(self._name, "bytes_spilled", size)
        if self._answered >= self._read and not self._has_input():
            for part in parts():
                self._frames.send_joined(functools.partial(list, [part]), stream)
        elif len(head) + size > LARGEST_FRAME:
            raise CannotFitError(
                f"{self._name} has yielded over 2 GB for the row at position {self._answered - 1} "
                f"of {self._task.label}, and Spark takes that as one batch. Give it smaller inputs."
            )
        else:
            self._frames.send_joined(parts, stream)

    def _forget(self) -> None:
        if self._spool:
            self._spool.close()
        self._spool, self._lengths, self._weight = None, [], 0
