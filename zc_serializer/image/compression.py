"""LZ4 for large values, where a sample shows that it pays."""

from typing import Any

from lz4 import block

from zc_serializer.errors import DamagedError

_SAMPLES, _SAMPLE_BYTES = 4, 512


def compress(view: memoryview, ratio: float) -> bytes | None:
    """None unless that makes the bytes `ratio` times smaller."""
    step = len(view) // _SAMPLES
    sample = b"".join([view[at : at + _SAMPLE_BYTES] for at in range(step // 2, len(view), step)])
    if len(block.compress(sample)) * ratio > len(sample):
        return None
    data: bytes = block.compress(view)
    return data if len(data) * ratio <= len(view) else None


def expand(data: Any, writable: bool) -> Any:
    """Check the data's checksum first: LZ4 notices only some damage."""
    try:
        return block.decompress(data, return_bytearray=writable)
    except (ValueError, block.LZ4BlockError) as error:
        raise DamagedError(f"a compressed value cannot be expanded ({error})") from None
