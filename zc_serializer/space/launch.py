"""Starts an executor's supervisor from PySpark's daemon, whose address space has no limit."""

import fcntl
import os
import socket
import sys
from contextlib import suppress

from zc_serializer.space.executor_dirs import ExecutorDirs
from zc_serializer.space.plan import VARIABLE, AgentConfig

SUPERVISOR_VARIABLE = "SPARK_ZC_SUPERVISOR"  # not the daemon's, or the hook would take it for one
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def command(module: str) -> list[str]:
    """Runs a module's main() with this copy of the package, and without the working directory."""
    path = "import sys; sys.path = [*filter(None, sys.path), sys.argv.pop(1)]"
    return [sys.executable, "-c", f"{path}; from {module} import main; main()", _ROOT]


def supervisor_command(listener: socket.socket, parent: int) -> list[str]:
    return [*command("zc_serializer.space.agent.supervisor"), str(listener.fileno()), str(parent)]


def serve_daemon() -> None:
    """Sees to it that there is a supervisor now, and again whenever the daemon forks a worker."""
    # Taken out, so that programs that tasks start neither see the secret nor come here.
    config, daemon = os.environ.pop(VARIABLE), os.getpid()

    def ensure() -> None:
        if os.getpid() == daemon:
            with suppress(OSError):  # workers then find no agent, and go inline
                start_supervisor(config, os.getppid())

    ensure()
    os.register_at_fork(before=ensure)


def start_supervisor(config: str, parent: int) -> int | None:
    """The new supervisor's process id, or None if the executor has one.

    The socket is listening on return, so a worker never has to guess whether an agent will come.
    """
    dirs = ExecutorDirs(AgentConfig.decode(config).plan)
    with suppress(FileExistsError):
        os.mkdir(dirs.path, 0o700)
    lock = os.open(dirs.path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            with dirs.socket_address() as address:
                with suppress(FileNotFoundError):
                    os.unlink(address)
                listener.bind(address)
            listener.listen(1024)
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
    except BlockingIOError:
        return None
    finally:
        os.close(lock)
