"""A standalone cluster on one machine whose two workers share no directory and no network stack.

    driver, master (.1) --- switch --- worker a (.2)
                               +------ worker b (.3)

The switch and the workers are network namespaces, joined by veth pairs. It needs root, iproute2
and util-linux, and leaves nothing behind.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

SUBNET = "198.18.77"  # set aside for benchmarks by RFC 2544
DRIVER = f"{SUBNET}.1"
MASTER_PORT = 7077


def possible() -> bool:
    return os.geteuid() == 0 and all(map(shutil.which, ["ip", "tc", "nsenter"]))


@dataclass(frozen=True)
class Host:
    address: str
    worker: int  # its process id

    def run(self, command: str) -> None:
        """In this host's network and mount namespaces."""
        _run(f"nsenter -t {self.worker} -n -m {command}")

    def sent_bytes(self) -> int:
        lines = Path(f"/proc/{self.worker}/net/dev").read_text().splitlines()
        return next(int(line.split()[9]) for line in lines if line.split()[0] == "eth0:")


@dataclass(frozen=True)
class Cluster:
    master: str
    conf: dict[str, str]  # what an application needs to run here
    hosts: tuple[Host, ...]
    private: Path  # each host has a directory of its own at this path

    def sent_bytes(self) -> int:
        return sum(host.sent_bytes() for host in self.hosts)

    def limit(self, megabits: int | None) -> None:
        """Sets the speed of each host's link, or with None leaves it as fast as the machine."""
        shape = f"tbf rate {megabits}mbit burst 256k latency 20ms" if megabits else "pfifo"
        for host in self.hosts:
            host.run(f"tc qdisc replace dev eth0 root {shape}")


@contextmanager
def two_hosts() -> Iterator[Cluster]:
    if not possible():
        raise SystemExit("The two-host cluster needs root, and the ip, tc and nsenter commands.")
    with ExitStack() as stack:
        # Or a timeout would leave the namespaces behind.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _exit))
        base = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="two-hosts-")))
        (private := base / "private").mkdir()
        names = _network(stack)
        master = f"spark://{DRIVER}:{MASTER_PORT}"
        _spawn(stack, base / "master.log", DRIVER, _daemon("master.Master", "-p", str(MASTER_PORT)))
        _until(_master_listens, base / "master.log")
        hosts = []
        for index, name in enumerate(names):
            (own := base / name).mkdir()
            address = f"{SUBNET}.{index + 2}"
            # `ip netns exec` gives the command a mount namespace as well.
            enter = ["ip", "netns", "exec", name, "sh", "-c"]
            enter += ['mount --bind "$0" "$1" && shift && exec "$@"', str(own), str(private)]
            worker = _daemon("worker.Worker", "-c", "1", "-m", "2g", "-d", f"{own}/work", master)
            pid = _spawn(stack, own / "log", address, enter + worker, SPARK_LOCAL_DIRS=str(private))
            hosts.append(Host(address, pid))
        for name in names:
            log = base / name / "log"
            _until(lambda: "Successfully registered" in log.read_text(), log)  # noqa: B023
        conf = {
            "spark.driver.host": DRIVER,
            "spark.driver.bindAddress": DRIVER,
            "spark.cores.max": "2",
            "spark.scheduler.minRegisteredResourcesRatio": "1",
        }
        yield Cluster(master, conf, tuple(hosts), private)


def _exit(number: int, _: object) -> None:
    sys.exit(128 + number)


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def _network(stack: ExitStack) -> list[str]:
    """Builds it, and returns the workers' namespaces."""
    used = json.loads(subprocess.check_output(["ip", "-j", "address"]))
    if any(a["local"].startswith(SUBNET) for link in used for a in link["addr_info"]):
        raise SystemExit(f"{SUBNET}.0/24 is in use, perhaps by another two-host cluster.")
    switch, *names = (f"zc{os.getpid()}{part}" for part in "sab")
    for name in (switch, *names):
        _run(f"ip netns add {name}")
        stack.callback(_run, f"ip netns delete {name}")
    _run(f"ip -n {switch} link add name switch up type bridge")
    ends = [("ip", switch), *((f"ip -n {name}", "eth0") for name in names)]
    for number, (ip, device) in enumerate(ends, 1):
        _run(f"{ip} link add name {device} up type veth peer name port{number} netns {switch}")
        stack.callback(_run, f"{ip} link delete {device}")
        _run(f"{ip} address add {SUBNET}.{number}/24 dev {device}")
        _run(f"ip -n {switch} link set port{number} master switch up")
    for name in names:
        _run(f"ip -n {name} link set lo up")
    return names


def _daemon(name: str, *arguments: str) -> list[str]:
    import pyspark

    launcher = os.path.join(os.path.dirname(pyspark.__file__), "bin", "spark-class")
    return [launcher, f"org.apache.spark.deploy.{name}", "--webui-port", "0", *arguments]


def _spawn(stack: ExitStack, log: Path, address: str, command: list[str], **more: str) -> int:
    import pyspark

    environment = {
        **os.environ,
        "SPARK_HOME": os.path.dirname(pyspark.__file__),
        "SPARK_LOCAL_IP": address,
        "SPARK_LOCAL_HOSTNAME": address,
        "SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false",
        "PYSPARK_PYTHON": sys.executable,
        **more,
    }
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)

    def end() -> None:
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(process.pid).children(recursive=True)
            process.kill()
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        process.wait()

    stack.callback(end)
    return process.pid


def _master_listens() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((DRIVER, MASTER_PORT)) == 0


def _until(ready: Callable[[], bool], log: Path) -> None:
    deadline = time.monotonic() + 60
    while not ready():
        if time.monotonic() > deadline:
            raise RuntimeError(f"Spark did not start:\n{log.read_text()[-2000:]}")
        time.sleep(0.1)
