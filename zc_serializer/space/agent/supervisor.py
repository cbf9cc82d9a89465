"""The process that restarts an executor's agent, and removes its files when the executor ends.

It holds the election lock and the listening socket, so workers' requests queue during a restart.
It never loads gRPC, which would not survive the fork.
"""

import os
import select
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from glob import glob

import psutil

from zc_serializer.space import map_outputs
from zc_serializer.space.executor_dirs import ExecutorDirs
from zc_serializer.space.launch import SUPERVISOR_VARIABLE, supervisor_command
from zc_serializer.space.plan import AgentConfig
from zc_serializer.space.table import Chunk

_POLL_SECONDS = 0.25
_MAX_CRASHES = 3  # in a row, by its own error; an agent that is killed is always restarted
_HEALTHY_SECONDS = 10  # an agent that ran for this long resets the count of crashes


def main() -> None:
    config = AgentConfig.decode(os.environ[SUPERVISOR_VARIABLE])
    listener = socket.socket(fileno=int(sys.argv[1]))
    dirs = ExecutorDirs(config.plan)
    try:
        _supervise(config, dirs, listener, _executor(int(sys.argv[2])))
    except psutil.NoSuchProcess:
        pass
    finally:
        _remove(dirs)


def _executor(parent: int) -> psutil.Process:
    """Spark's JVM: the daemon's parent, unless a script stands between them."""
    first = psutil.Process(parent)
    process: psutil.Process | None = first
    with suppress(psutil.AccessDenied):
        while process:
            if any(word.startswith("org.apache.spark.") for word in process.cmdline()):
                return process
            process = process.parent()
    return first


def _supervise(
    config: AgentConfig, dirs: ExecutorDirs, listener: socket.socket, jvm: psutil.Process
) -> None:
    signals, wake = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    agent, crashes, started = 0, 0, 0.0
    # The driver's JVM starts daemons too, to plan Python data sources. They shuffle nothing.
    wanted = config.plan.local or "--hostname" in jvm.cmdline()
    if not wanted:
        listener.close()
    try:
        # On local[N] the JVM outlives the application, but Spark's directory does not.
        while _lives(jvm) and os.path.isdir(dirs.local_dirs[0]):
            due = not agent and time.monotonic() - started > _POLL_SECONDS
            if wanted and due and crashes < _MAX_CRASHES:
                agent, started = _fork_agent(config, dirs, listener, jvm), time.monotonic()
            ready, _, _ = select.select([signals], [], [], _POLL_SECONDS)
            if ready and set(os.read(signals, 64)) != {signal.SIGCHLD}:
                return
            if agent and (ended := os.waitpid(agent, os.WNOHANG))[0]:
                crashed = os.WIFEXITED(ended[1]) and time.monotonic() - started < _HEALTHY_SECONDS
                agent, crashes = 0, crashes + 1 if crashed else 0
                if crashes == _MAX_CRASHES:
                    listener.close()
                    if not config.plan.local:
                        _disown(dirs)
    finally:
        if agent:
            os.kill(agent, signal.SIGKILL)
            os.waitpid(agent, 0)


def _lives(process: psutil.Process) -> bool:
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def _fork_agent(
    config: AgentConfig, dirs: ExecutorDirs, listener: socket.socket, jvm: psutil.Process
) -> int:
    supervisor = os.getpid()
    if pid := os.fork():
        return pid
    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=_succeed, args=[supervisor, listener, jvm.pid], daemon=True).start()
        from zc_serializer.space.agent.server import Agent

        Agent(config, dirs, jvm.cmdline(), supervisor).serve(listener)
    except BaseException:
        print("spark-itask: this executor's agent failed.", file=sys.stderr)
        traceback.print_exc()
    finally:
        os._exit(1)


def _succeed(supervisor: int, listener: socket.socket, jvm: int) -> None:
    """In the agent: if the supervisor is killed, this process becomes the supervisor."""
    while os.getppid() == supervisor:
        time.sleep(_POLL_SECONDS)
    os.execv(sys.executable, supervisor_command(listener, jvm))


def _disown(dirs: ExecutorDirs) -> None:
    """Has Spark rerun the maps whose chunks no agent will serve again."""
    names = [name for root in dirs.chunk_dirs for name in glob("*.chunk", root_dir=root)]
    with suppress(OSError):
        map_outputs.discard(dirs.local_dirs, {Chunk.named(name).attempt for name in names})


def _remove(dirs: ExecutorDirs) -> None:
    _disown(dirs)  # first, since a neighbour on this host can read a dead executor's shuffle files
    for directory in (*dirs.chunk_dirs, dirs.path):
        shutil.rmtree(directory, ignore_errors=True)
