"""What received segments still hold, after a sweep."""

from collections import namedtuple

from zc_serializer.image import extension, segments

Pinned = namedtuple("Pinned", "segments bytes bytes_in_use")


def pinned():
    segments.sweep()
    return Pinned(*extension.native.pinned())
