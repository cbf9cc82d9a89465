"""One executor's place on disk. Its daemons, workers and agent each work it out alone."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

import xxhash

from zc_serializer.space.plan import Plan


class ExecutorDirs:
    def __init__(self, plan: Plan) -> None:
        # Spark sets this to the executor's own blockmgr-<uuid> directories.
        spark_dirs = os.environ.get("SPARK_LOCAL_DIRS", "")
        self.local_dirs = [os.path.abspath(path) for path in spark_dirs.split(",")]
        self.member = xxhash.xxh3_64_intdigest(os.fsencode(plan.application + spark_dirs))
        name = f"zc-{self.member:016x}"
        # The lock and the socket stay with Spark's files, however unusable spark.zc.dir is.
        self.path = os.path.join(self.local_dirs[0], name)
        # A worker may change its directory, so a relative path starts from Spark's.
        self.chunk_dirs = [
            os.path.join(self.local_dirs[0], os.path.expanduser(root), name)
            for root in plan.directories or self.local_dirs
        ]

    def make_chunk_dir(self, directory: str) -> None:
        """Raises OSError once Spark has removed its directories, and does not bring them back."""
        os.stat(self.local_dirs[0])
        make_private(directory)

    @contextmanager
    def socket_address(self) -> Iterator[str]:
        """A socket's address holds 108 bytes, and YARN's directories alone are longer."""
        directory = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{directory}/agent.socket"
        finally:
            os.close(directory)


def is_private(path: str) -> bool:
    """Whether this is a directory that only this user can enter."""
    try:
        status = os.lstat(path)
    except OSError:
        return False
    mode = status.st_mode
    return stat.S_ISDIR(mode) and status.st_uid == os.geteuid() and not mode & 0o077


def make_private(path: str) -> None:
    os.makedirs(path, 0o700, exist_ok=True)
    if not is_private(path):
        raise PermissionError(f"{path} is not private to this user")
