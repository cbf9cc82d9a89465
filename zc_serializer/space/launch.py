"""Starts an executor's keeper from PySpark's daemon, whose address space has no limit."""

import fcntl
import os
import socket
import sys
from contextlib import suppress

from zc_serializer.space.executor_dirs import Home
from zc_serializer.space.plan import VARIABLE, Charter

KEEPER_VARIABLE = "SPARK_ZC_KEEPER"  # not the daemon's, or the hook would take it for one
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def command(module: str) -> list[str]:
    """Runs a module's main() with this copy of the package, and without the working directory."""
    path = "import sys; sys.path = [*filter(None, sys.path), sys.argv.pop(1)]"
    return [sys.executable, "-c", f"{path}; from {module} import main; main()", _ROOT]


def keeper_command(listener: socket.socket, parent: int) -> list[str]:
    return [*command("zc_serializer.space.agent.supervisor"), str(listener.fileno()), str(parent)]


def serve_daemon() -> None:
    """Sees to it that there is a keeper now, and again whenever the daemon forks a worker."""
    # Taken out, so that programs that tasks start neither see the secret nor come here.
    charter, daemon = os.environ.pop(VARIABLE), os.getpid()

    def ensure() -> None:
        if os.getpid() == daemon:
            with suppress(OSError):  # workers then find no agent, and go inline
                start_keeper(charter, os.getppid())

    ensure()
    os.register_at_fork(before=ensure)


def start_keeper(charter: str, parent: int) -> int | None:
    """The new keeper's process id, or None if the executor has one.

    The socket is listening on return, so a worker never has to guess whether an agent will come.
    """
    home = Home(Charter.decode(charter).plan)
    with suppress(FileExistsError):
        os.mkdir(home.path, 0o700)
    lock = os.open(home.path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            with home.socket_address() as address:
                with suppress(FileNotFoundError):
                    os.unlink(address)
                listener.bind(address)
            listener.listen(1024)
            listener.set_inheritable(True)
            os.set_inheritable(lock, True)
            return os.posix_spawn(
                sys.executable,
                keeper_command(listener, parent),
                {**os.environ, KEEPER_VARIABLE: charter},
                # The daemon talks to the JVM over these two, and signals its whole process group.
                file_actions=[(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1)],
                setpgroup=0,
            )
    except BlockingIOError:
        return None
    finally:
        os.close(lock)
