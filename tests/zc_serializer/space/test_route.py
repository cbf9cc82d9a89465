import pytest

from _spark_plugin.settings import PluginWarning, SettingError, Settings, check
from zc_serializer.space import route
from zc_serializer.space.channel import Unavailable
from zc_serializer.space.driver.exchange_space import ExchangeSpace
from zc_serializer.space.plan import Plan
from zc_serializer.space.worker.writer import ChunkWriter

PLAN = Plan("test", "auto", "", (), False, 3, executors=2)
MET = route.View(members=2, verified=True, shared=False, speed=1 << 30)


@pytest.mark.parametrize(
    "setting",
    [
        "spark.shuffle.service.enabled=true",
        "spark.dynamicAllocation.enabled= TRUE",
        "spark.streaming.dynamicAllocation.enabled=true",
        "spark.decommission.enabled=true",
        "spark.io.encryption.enabled=${system:encrypt}",
        "spark.io.encryption.enabled=true",
        "spark.network.crypto.enabled=true",
        "spark.ssl.rpc.enabled=true",
        "spark.authenticate=true",
        "spark.authenticate.enableSaslEncryption=true",
        "spark.shuffle.manager=org.apache.spark.shuffle.celeborn.SparkShuffleManager",
        "spark.shuffle.sort.io.plugin.class=com.example.RemoteShuffle",
        "spark.shuffle.useOldFetchProtocol=true",
        "spark.task.maxFailures=1",
        "spark.task.maxFailures=+01",
        "spark.kubernetes.local.dirs.tmpfs=true",
    ],
)
def test_an_unsafe_configuration_goes_inline_even_against_the_setting(setting):
    name, value = setting.split("=")
    with pytest.warns(PluginWarning, match=name):
        conf = {"spark.master": "yarn", "spark.zc.route": "exchange", name: value}
        space = ExchangeSpace(conf, lambda: None)
    writer = ChunkWriter(space.plan, 1, 4)
    assert (
        not (not writer.route.reason or writer.route.blobs or space.environment)
        and name in writer.route.reason
    )
    with pytest.raises(Unavailable, match=name):
        writer.write(b"x", 0)


@pytest.mark.parametrize("master", ["local[2]", "yarn"])
def test_with_authentication_nothing_that_listens_is_started(master, monkeypatch):
    monkeypatch.delattr("subprocess.Popen")
    space = ExchangeSpace({"spark.master": master, "spark.authenticate": "true"}, lambda: None)
    assert "spark.authenticate" in space.plan.obstacle and not space.environment


def test_stock_values_and_cluster_settings_on_local_are_no_obstacle():
    stock = {"spark.shuffle.manager": "SORT", "spark.shuffle.service.enabled": "false"}
    assert not route.obstacle(stock, local=False)
    assert not route.obstacle({"spark.dynamicAllocation.enabled": "true"}, local=True)


@pytest.mark.parametrize(
    ("plan", "view", "reducers", "images", "blobs", "reason"),
    [
        ({}, {}, 4, False, True, "compact"),
        ({"one_host": True}, {"shared": True}, 4, False, True, ""),
        ({"one_host": True}, {"shared": True}, 10_000, False, True, ""),
        ({"route": "exchange"}, {}, 10_000, True, True, ""),
        ({"one_host": True}, {}, 4, False, True, "compact"),
        ({"route": "exchange"}, {"verified": False}, 4, True, True, ""),
        ({"route": "exchange"}, {"trouble": "Blocked."}, 4, False, False, "Blocked."),
        ({}, {"verified": False}, 4, False, False, "reached yet"),
        ({"executors": 3}, {}, 4, False, False, "reached yet"),
        ({}, {}, 10_000, False, False, "reducers"),
        ({}, {"speed": 30 << 20}, 4, False, True, "link"),
        ({}, {"speed": 1 << 20}, 4, False, False, "link"),
    ],
)
def test_choice(plan, view, reducers, images, blobs, reason):
    chosen = route.choose(PLAN._replace(**plan), MET._replace(**view), reducers)
    assert chosen[:2] == (images, blobs) and reason in chosen.reason
    assert bool(chosen.reason) == bool(reason)


@pytest.mark.parametrize(("setting", "forced"), [("auto", False), ("exchange", True)])
def test_choice_on_a_local_master(setting, forced):
    chosen = route.settled(PLAN._replace(local=True, route=setting))
    assert chosen[:3] == (forced, True, "") and bool(chosen.ratio) != forced


def test_the_slower_the_way_the_less_a_value_must_shrink():
    views = [MET._replace(shared=True), MET, MET._replace(speed=30 << 20)]
    host, link, slow = (route.choose(PLAN._replace(one_host=True), v, 4).ratio for v in views)
    assert host > link > slow > 1


@pytest.mark.parametrize(
    ("wait", "retries", "seconds"),
    [
        ("", "", 15),
        ("10", "+6", 60),
        (" 2MIN", "1", 120),
        ("2999ms", "10", 20),
        ("-5s", "-2", 3),
        ("5s", "0", 3),
        ("${system:wait}", "4", 20),
    ],
)
def test_a_reader_is_as_patient_as_spark(wait, retries, seconds):
    conf = {"spark.shuffle.io.retryWait": wait, "spark.shuffle.io.maxRetries": retries}
    assert (
        ExchangeSpace({"spark.zc.route": "inline", **conf}, lambda: None).plan.patience == seconds
    )


@pytest.mark.parametrize(("value", "share"), [("", True), ("True", True), (" FALSE", False)])
def test_executors_read_each_others_files_only_if_spark_may(value, share):
    conf = {"spark.zc.route": "inline", "spark.shuffle.readHostLocalDisk": value}
    assert ExchangeSpace(conf, lambda: None).plan.share == share


def test_the_drivers_address_may_come_from_a_variable(monkeypatch):
    monkeypatch.setenv("POD_IP", "127.0.0.1")
    space = ExchangeSpace(
        {"spark.master": "yarn", "spark.driver.bindAddress": "${env:POD_IP}"}, lambda: None
    )
    space.stop()
    assert not space.plan.obstacle


def test_an_executor_without_an_agent_goes_inline(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path))
    assert ChunkWriter(PLAN, 1, 4).route.reason == route.NO_AGENT


def test_settings_as_people_type_them():
    conf = {"route": " Exchange", "dir": "/a/, file:///b,/a,", "chunkSize": "1GB", "port": " 7100"}
    parsed = Settings.read({f"spark.zc.{name}": value for name, value in conf.items()})
    assert parsed == Settings(
        route="exchange", directories=("/a", "/b"), chunk_size=1 << 30, agent_port=7100
    )


@pytest.mark.parametrize(
    "setting", ["route=fast", "dir=hdfs://x/y", "chunkSize=1k", "port=80", "driver.port=-1"]
)
def test_a_bad_setting_is_named(setting):
    name, value = f"spark.zc.{setting}".split("=")
    with pytest.raises(SettingError, match=f"{name} is .* takes"):
        Settings.read({name: value})


def test_an_unknown_setting_gets_the_nearest():
    with pytest.warns(PluginWarning, match="Did you mean spark.zc.chunkSize"):
        check({"spark.zc.chunksize": "1m"}, "spark.zc.")
