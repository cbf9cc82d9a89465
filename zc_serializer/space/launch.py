"""Starts an executor's supervisor from PySpark's daemon, whose address space has no limit.

The daemon does so when a worker signals it. A supervisor holds a lock on the executor's directory.
"""

import fcntl
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from zc_serializer.space.executor_dirs import SOCKET, ExecutorDirs
from zc_serializer.space.plan import VARIABLE, AgentConfig

SUPERVISOR_VARIABLE = "SPARK_ZC_SUPERVISOR"  # under plan.VARIABLE, the hook would see a daemon
_DAEMON_VARIABLE = "SPARK_ZC_DAEMON"  # its process id, which a restarted worker must know too
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def command(module: str) -> list[str]:
    """Runs a module's main() with this copy of the package, and without the working directory."""
    path = "import sys; sys.path = [*filter(None, sys.path), sys.argv.pop(1)]"
    return [sys.executable, "-c", f"{path}; from {module} import main; main()", _ROOT]


def supervisor_command(listener: socket.socket, parent: int) -> list[str]:
    return [*command("zc_serializer.space.agent.supervisor"), str(listener.fileno()), str(parent)]


def serve_daemon() -> None:
    """Starts the supervisor at a worker's signal, and again at any later fork if it has died."""
    # Removed, so that a task's subprocesses neither see the secret nor run this function.
    config, daemon = os.environ.pop(VARIABLE), os.getpid()
    is_wanted = False

    def ensure() -> None:
        if is_wanted and os.getpid() == daemon:
            with suppress(Exception):  # workers then find no agent, and go inline
                start_supervisor(config, os.getppid())

    def want(*_: object) -> None:
        nonlocal is_wanted
        is_wanted = True
        ensure()

    def forget() -> None:
        if signal.getsignal(signal.SIGWINCH) is want:
            signal.signal(signal.SIGWINCH, signal.SIG_DFL)

    os.register_at_fork(before=ensure, after_in_child=forget)
    if sys.orig_argv[1:3] == ["-m", "pyspark.daemon"]:
        # Like the watchdog's SIGURG, this is ignored by a process that does not expect it.
        signal.signal(signal.SIGWINCH, want)
        os.environ[_DAEMON_VARIABLE] = str(daemon)
    else:  # it may be a worker itself, which is about to limit its address space for good
        want()


def has_daemon() -> bool:
    """In a worker: whether there is a daemon that starts the supervisor on demand."""
    return _DAEMON_VARIABLE in os.environ


def wake_daemon() -> bool:
    """False if there is none."""
    try:
        os.kill(int(os.environ[_DAEMON_VARIABLE]), signal.SIGWINCH)
    except (KeyError, OSError):
        return False
    return True


def is_running(dirs: ExecutorDirs) -> bool:
    """Whether there is a supervisor, at whose socket requests wait for the agent."""
    if not os.path.exists(os.path.join(dirs.path, SOCKET)):
        return False
    with suppress(OSError), holding_off(dirs):
        return False  # the socket is that of a supervisor that was killed
    return True


def holding_off(dirs: ExecutorDirs) -> AbstractContextManager[int]:
    """No supervisor starts within this. Raises BlockingIOError if there is one."""
    return _locked(dirs, fcntl.LOCK_SH)


@contextmanager
def _locked(dirs: ExecutorDirs, kind: int) -> Iterator[int]:
    with suppress(FileExistsError):
        os.mkdir(dirs.path, 0o700)
    lock = os.open(dirs.path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
        yield lock
    finally:
        os.close(lock)


def start_supervisor(config: str, parent: int) -> int | None:
    """The new supervisor's process id, or None if the executor has one or a worker holds it off.

    The socket is listening once it has its name, so a worker that finds it can send a request.
    """
    dirs = ExecutorDirs(AgentConfig.decode(config).plan)
    with (
        suppress(BlockingIOError),
        _locked(dirs, fcntl.LOCK_EX) as lock,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        with dirs.socket_address(f"{SOCKET}.new") as new, dirs.socket_address() as address:
            for stale in address, new:
                with suppress(FileNotFoundError):
                    os.unlink(stale)
            listener.bind(new)
            listener.listen(1024)
            os.rename(new, address)
        listener.set_inheritable(True)
        os.set_inheritable(lock, True)
        return os.posix_spawn(
            sys.executable,
            supervisor_command(listener, parent),
            {**os.environ, SUPERVISOR_VARIABLE: config},
            # The daemon talks to the JVM over these two, and signals its whole process group.
            file_actions=[(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1)],
            setpgroup=0,
        )
    return None
