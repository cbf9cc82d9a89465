"""Reads the lines of `textFile` in a worker without stock's three Python calls for each line.

It never reads ahead: `zip` and `wholeTextFiles` have two readers take turns on one stream.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from typing import IO, Any

_END, _NULL = -1, -5
_LENGTH = struct.Struct("!i")


def read_lines(stream: IO[bytes], decode: bool) -> Iterator[str | bytes | None]:
    read, unpack = stream.read, _LENGTH.unpack
    with suppress(struct.error, EOFError):  # as in stock; the worker notices a broken stream next
        while (length := unpack(read(4))[0]) != _END:
            if length == _NULL:
                yield None
            else:
                yield read(length).decode() if decode else read(length)


def speed_up(deserializer: Any) -> None:
    """Takes PySpark's UTF8Deserializer, and leaves it alone if it reads another format."""

    def load_stream(self: Any, stream: IO[bytes]) -> Any:
        if type(self).loads is not loads:  # someone has overridden it
            return stock(self, stream)
        return read_lines(stream, self.use_unicode)

    sample = struct.pack("!i2siiii", 2, "é".encode(), _NULL, 0, _END, 0)
    with suppress(Exception):
        plain, stock, loads = deserializer(), deserializer.load_stream, deserializer.loads
        if list(stock(plain, BytesIO(sample))) == list(load_stream(plain, BytesIO(sample))):
            deserializer.load_stream = load_stream
