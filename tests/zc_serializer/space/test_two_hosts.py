"""A standalone cluster whose executors share nothing but a link. It needs root and nft."""

import shutil
import threading
import time
import warnings
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

import zc_serializer
from _spark_plugin.settings import PluginWarning
from benchmarks.two_hosts import possible, two_hosts
from spark_itask.application import ZC, application
from tests.waiting import eventually
from tests.zc_serializer.space import strike
from tests.zc_serializer.space.rig import ended
from tests.zc_serializer.space.strike import PHASES, Job, recovered, reports
from zc_serializer.space.agent import store
from zc_serializer.space.agent.membership import BLOCKED

pytestmark = [
    pytest.mark.spark,
    pytest.mark.slow,
    pytest.mark.skipif(not (possible() and shutil.which("nft")), reason="needs root, ip and nft"),
]
PORT = 7100
ALL_RECORDS = strike.MAPS * strike.RECORDS
every_phase = pytest.mark.parametrize("phase", PHASES)


@pytest.fixture(scope="module")
def expected():
    with application() as sc:
        return strike.answer(strike.source(sc))


@pytest.fixture(scope="module")
def cluster(expected):
    """Each host keeps its chunks on a small file system of its own."""
    with two_hosts() as cluster:
        for host in cluster.hosts:
            host.run(f"mkdir {cluster.private}/chunks")
            host.run(f"mount -t tmpfs -o size=600m tmpfs {cluster.private}/chunks")
        yield cluster


def disks(cluster):
    return [Path(f"/proc/{host.worker}/root{cluster.private}/chunks") for host in cluster.hosts]


@contextmanager
def running(cluster, conf=()):
    """Checks at the end that the application has left nothing."""
    place = {"spark.zc.dir": f"{cluster.private}/chunks", "spark.zc.port": str(PORT)}
    conf = {**ZC, **strike.CONF, **cluster.conf, **place, "spark.log.level": "OFF", **dict(conf)}
    with application(conf, cluster.master) as sc:
        sc.chunks = lambda: [path for disk in disks(cluster) for path in disk.rglob("*.chunk")]
        yield sc
        ours = strike.started("zc_serializer.space")
    eventually(lambda: all(map(ended, ours)))
    assert not [path for disk in disks(cluster) for path in disk.iterdir()]


@contextmanager
def firewall(cluster):
    """Yields the function that makes each host drop what is sent to its agent."""

    def close(*_):
        for host in cluster.hosts:
            host.run(f"nft add rule inet wall input tcp dport {PORT} drop")

    for host in cluster.hosts:
        host.run("nft add table inet wall")
        host.run("nft add chain inet wall input { type filter hook input priority 0 ; }")
    try:
        yield close
    finally:
        for host in cluster.hosts:
            host.run("nft delete table inet wall")


@pytest.mark.filterwarnings("ignore:Executors cannot reach")
class TestExchange:
    @pytest.fixture(scope="class")
    @classmethod
    def sc(cls, cluster):
        with running(cluster) as sc:
            yield sc

    @pytest.fixture(autouse=True)
    def _healthy(self, sc):
        recovered(sc)

    def test_zero_change_across_the_link(self, sc, cluster):
        before = cluster.sent_bytes()
        assert strike.blocks_a_record(sc) <= 0.2
        assert cluster.sent_bytes() - before > 10 << 20

    @every_phase
    @pytest.mark.parametrize("fault", strike.FAULTS)
    def test_fault(self, sc, expected, tmp_path, fault, phase):
        assert strike.survive(sc, tmp_path, fault, phase) == expected

    @every_phase
    def test_disk_full(self, sc, cluster, expected, tmp_path, phase):
        ballast = [disk / "ballast" for disk in disks(cluster)]

        def fill(_):
            for path in ballast:
                with suppress(OSError), path.open("wb", 0) as file:
                    while file.write(bytes(1 << 20)):
                        pass

        try:
            assert Job(sc, tmp_path, phase).run(fill) == expected
            assert not any(shutil.disk_usage(disk).free > 50 << 20 for disk in disks(cluster))
            if phase == "write":
                assert store.FULL in zc_serializer.stats(sc).fallbacks
        finally:
            for path in ballast:
                path.unlink()

    @every_phase
    def test_link_cut_for_a_while(self, sc, cluster, expected, tmp_path, phase):
        host = cluster.hosts[1]
        mend = threading.Timer(8, host.run, ["ip link set eth0 up"])

        def cut(_):
            host.run("ip link set eth0 down")
            mend.start()

        assert Job(sc, tmp_path, phase).run(cut) == expected
        mend.join()

    @every_phase
    def test_agents_link_cut_for_good(self, sc, cluster, expected, tmp_path, phase):
        before = zc_serializer.stats(sc).fallbacks.get(BLOCKED, 0)
        with firewall(cluster) as close:
            assert Job(sc, tmp_path, phase).run(close) == expected
        assert zc_serializer.stats(sc).fallbacks[BLOCKED] > before

    def test_metadata_server_gone_between_the_stages(self, sc, expected, tmp_path):
        assert Job(sc, tmp_path, "between").run(strike.kill_server) == expected


class TestSpeculation:
    @pytest.fixture(scope="class")
    @classmethod
    def sc(cls, cluster):
        conf = {"spark.speculation": "true", "spark.speculation.quantile": "0.5"}
        with running(cluster, {**conf, "spark.speculation.efficiency.enabled": "false"}) as sc:
            recovered(sc)
            yield sc

    @every_phase
    def test_a_straggler_is_overtaken(self, sc, expected, tmp_path, phase):
        def wait_for_spark_to_end(worker):
            eventually(lambda: phase == "between" or ended(worker), 60)

        assert Job(sc, tmp_path, phase).run(wait_for_spark_to_end) == expected
        assert not zc_serializer.stats(sc).inline_records

    def test_metadata_server_gone_during_the_read(self, sc, expected, tmp_path):
        assert Job(sc, tmp_path, "read").run(strike.kill_server) == expected


def test_auto_finds_a_firewall_before_any_handle_is_written(cluster, expected):
    with warnings.catch_warnings(record=True) as caught, ExitStack() as wall:
        warnings.simplefilter("always", PluginWarning)
        wall.enter_context(firewall(cluster))()
        with running(cluster, {"spark.zc.route": "auto"}) as sc:
            assert strike.answer(strike.source(sc)) == expected
            stats = zc_serializer.stats(sc)
            assert stats.inline_records == ALL_RECORDS and not stats.exchange_bytes
            eventually(lambda: any(w.category is PluginWarning for w in caught))
            assert {report["problem"] for report in reports(sc)} == {BLOCKED}
            time.sleep(2)
            wall.close()
            recovered(sc)
            assert strike.answer(strike.source(sc)) == expected
            stats = zc_serializer.stats(sc)
            assert stats.fetched_bytes and not stats.exchange_records  # large values only
    (message,) = (str(w.message) for w in caught if w.category is PluginWarning)
    assert f"port {PORT}" in message
