"""The exchange space: chunk files that carry a shuffle's bytes past Spark, which carries handles.

    driver ---- starts ----> metadata server <--- register, acquire, get_remote, release ---+
                                                                                            |
    daemon ---- starts ----> keeper ---- starts and restarts ----> agent <---- gRPC ----> agent
      |                                                            ^   |
      +-- forks --> worker --- Unix socket: route, lease, fetch ---+   +--> recycles chunk files
                      +------- reads and writes chunk files itself

This module is what workers use. It loads neither gRPC nor anything else that is large.
"""

from zc_serializer.space.channel import Unavailable
from zc_serializer.space.plan import Plan
from zc_serializer.space.reader import ChunkLost, ChunkReader
from zc_serializer.space.table import Extent
from zc_serializer.space.writer import ChunkWriter

__all__ = ["ChunkLost", "ChunkReader", "ChunkWriter", "Extent", "Plan", "Unavailable"]
