"""What the readers of shuffles, caches and broadcasts have in common."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from zc_serializer.errors import DamagedError
from zc_serializer.image import extension, header

_MAX_REFUSALS = 100_000


class ReadAbandoned(BaseException):
    """Ends a user's loop that catches every Exception and would retry a failed reader for ever."""


class Receiver:
    """What the C Loader calls back. A subclass adds `fetch` and `global_of`; see _native.pyi."""

    def __init__(self, source: str) -> None:
        self.error: BaseException | None = None
        self._source, self._complete, self._refusals = source, False, 0

    def more(self) -> bytes:
        raise DamagedError("only a broadcast's program comes in pieces")

    def _records(self, loaders: Iterable[Iterable[Any]]) -> Iterator[Any]:
        """Ends only once `_complete` is set. Once it has raised, every further read raises."""
        return chain(chain.from_iterable(loaders), iter(self._end, None))

    def _end(self) -> None:
        if not self._complete:
            self._refusals += 1
            kind = RuntimeError if self._refusals <= _MAX_REFUSALS else ReadAbandoned
            raise kind(
                f"reading the {self._source} failed earlier, and to read on would leave out records"
            ) from self.error

    def _compact(self: Any, segment: Any, deferred: Iterable[Any], expanded: int) -> Any:
        """A loader for the compact form. With `expanded` 0 it makes ordinary objects."""
        if extension.MISSING:
            from zc_serializer.image.decoder import Decoder

            return Decoder(self, segment[header.SIZE :], deferred)
        return extension.native.Loader(
            self, segment, deferred, 0, header.SIZE, expanded, b"", False
        )
