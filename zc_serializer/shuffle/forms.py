"""Whether a map task's next segment is an image or compact, by what the last compact one cost.

An image is several times larger, and spares the reader one pass. For a small record that is read
once, that does not pay. It does for long text that the compact form would turn into UTF-8 and back.
"""

# Nanoseconds, writer and reader together. `spark-itask bench micro` shows the two forms' totals.
_MOVED_BYTE = 0.7  # through a chunk's file; between a new file's cost and a recycled one's
_EXPANDED_BYTE = 0.1
_UTF8_BYTE = 2.0
_PLACING = 10_000  # an image at its address

_IMAGES_IN_A_ROW = 31  # before a compact segment shows whether the records have changed


class Forms:
    def __init__(self) -> None:
        self._images = 0

    def next_is_image(self) -> bool:
        is_image = self._images > 0
        self._images -= is_image
        return is_image

    def observe(self, size: int, expanded: int, utf8: int) -> None:
        """Takes a compact segment's bytes: as it is, as objects, and of text that is not ASCII."""
        compact = _MOVED_BYTE * size + _EXPANDED_BYTE * expanded + _UTF8_BYTE * utf8
        image = _MOVED_BYTE * max(expanded, size) + _PLACING
        self._images = _IMAGES_IN_A_ROW if image < compact else 0
