"""A group whose values stay on disk while the user reads them."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any


class StoredGroup:
    """Can be read any number of times. It keeps its file open, and is pickled as a plain list."""

    def __init__(self, length: int, nbytes: int) -> None:
        self._length = length
        self.nbytes = nbytes
        """Its size once loaded. An ITask counts that, since pickling the group loads all of it."""

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    def __len__(self) -> int:
        return self._length

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)

    def __repr__(self) -> str:
        return f"<{self._length} values on disk>"
