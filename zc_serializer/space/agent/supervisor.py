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
from zc_serializer.space.executor_dirs import Home
from zc_serializer.space.launch import KEEPER_VARIABLE, keeper_command
from zc_serializer.space.plan import Charter
from zc_serializer.space.table import Chunk

_POLL_SECONDS = 0.25
_MOST_CRASHES = 3  # in a row, by its own error; an agent that is killed is always restarted
_HEALTHY_SECONDS = 10  # an agent that has run for this long begins a new row


def main() -> None:
    charter = Charter.decode(os.environ[KEEPER_VARIABLE])
    listener = socket.socket(fileno=int(sys.argv[1]))
    home = Home(charter.plan)
    try:
        _keep(charter, home, listener, _executor(int(sys.argv[2])))
    except psutil.NoSuchProcess:
        pass
    finally:
        _remove(home)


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


def _keep(charter: Charter, home: Home, listener: socket.socket, jvm: psutil.Process) -> None:
    signals, wake = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    agent, crashes, started = 0, 0, 0.0
    # The driver's JVM starts daemons too, to plan Python data sources. They shuffle nothing.
    wanted = charter.plan.local or "--hostname" in jvm.cmdline()
    if not wanted:
        listener.close()
    try:
        # On local[N] the JVM outlives the application, but Spark's directory does not.
        while _lives(jvm) and os.path.isdir(home.local_dirs[0]):
            due = not agent and time.monotonic() - started > _POLL_SECONDS
            if wanted and due and crashes < _MOST_CRASHES:
                agent, started = _fork_agent(charter, home, listener, jvm), time.monotonic()
            ready, _, _ = select.select([signals], [], [], _POLL_SECONDS)
            if ready and set(os.read(signals, 64)) != {signal.SIGCHLD}:
                return
            if agent and (ended := os.waitpid(agent, os.WNOHANG))[0]:
                crashed = os.WIFEXITED(ended[1]) and time.monotonic() - started < _HEALTHY_SECONDS
                agent, crashes = 0, crashes + 1 if crashed else 0
                if crashes == _MOST_CRASHES:
                    listener.close()
                    if not charter.plan.local:
                        _disown(home)
    finally:
        if agent:
            os.kill(agent, signal.SIGKILL)
            os.waitpid(agent, 0)


def _lives(process: psutil.Process) -> bool:
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def _fork_agent(charter: Charter, home: Home, listener: socket.socket, jvm: psutil.Process) -> int:
    keeper = os.getpid()
    if pid := os.fork():
        return pid
    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=_succeed, args=[keeper, listener, jvm.pid], daemon=True).start()
        from zc_serializer.space.agent.server import Agent

        Agent(charter, home, jvm.cmdline(), keeper).serve(listener)
    except BaseException:
        print("spark-itask: this executor's agent failed.", file=sys.stderr)
        traceback.print_exc()
    finally:
        os._exit(1)


def _succeed(keeper: int, listener: socket.socket, jvm: int) -> None:
    """In the agent: if the keeper is killed, this process becomes the keeper."""
    while os.getppid() == keeper:
        time.sleep(_POLL_SECONDS)
    os.execv(sys.executable, keeper_command(listener, jvm))


def _disown(home: Home) -> None:
    """Has Spark rerun the maps whose chunks no agent will serve again."""
    names = [name for root in home.chunk_dirs for name in glob("*.chunk", root_dir=root)]
    with suppress(OSError):
        map_outputs.discard(home.local_dirs, {Chunk.named(name).attempt for name in names})


def _remove(home: Home) -> None:
    _disown(home)  # first, since a neighbour on this host can read a dead executor's shuffle files
    for directory in (*home.chunk_dirs, home.path):
        shutil.rmtree(directory, ignore_errors=True)
