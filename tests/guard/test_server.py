"""The guard and the metrics of a real `vllm serve`."""

import json
import urllib.request
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec

import pytest
from prometheus_client.parser import text_string_to_metric_families

from moepad.harness.engine import free_port
from moepad.harness.process.groups import Group
from moepad.matrix import live
from moepad.matrix.cases import BY_ID
from moepad.matrix.serving import server_case
from moepad.matrix.serving.launch import Server
from moepad.shared.registry import FIX_IDS

CASE = BY_ID["serve-gpt-oss-aiter-tp2"]
CASE = replace(CASE, experts=replace(CASE.experts, hidden=448))
pytestmark = pytest.mark.fault("w4a16-bias", "reload-trtllm")


@pytest.fixture(scope="module")
def serve(cpu_host):
    folder = cpu_host.folder / "guarded"
    write = Group("moepad.matrix.serving.small_model:write", (CASE.experts, folder))
    assert not cpu_host.run(write)[0].error

    @contextmanager
    def start(case, *flags, name="server", **variables):
        more, env, _ = server_case.lane_setup(cpu_host, case, folder)
        args = [*server_case.arguments(case, str(folder), True), *more, *flags]
        with Server(args, env | variables, cpu_host.folder / f"{name}.log", 600) as server:
            try:
                yield server
            finally:
                print(server.log[-12000:])

    return start


def scrape(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    text = opener.open(f"{server.url}/metrics", timeout=30).read().decode()
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def by_engine(samples, name, **labels):
    return {
        sample.labels["engine"]: sample.value
        for sample in samples
        if sample.name == f"vllm:moepad_{name}" and labels.items() <= sample.labels.items()
    }


def test_every_api_server_reports_every_engine_and_follows_a_reload(serve):
    flags = ("--api-server-count", "2", "--disable-log-stats")
    with serve(replace(CASE, tp=1, dp=2), *flags, VLLM_SERVER_DEV_MODE="1") as server:
        server.wait_until_ready()
        assert server.log.count("moepad: guard: gpt_oss, mxfp4, DP2 on AITER_MXFP4_BF16") == 2
        assert server.log.index("moepad: guard") < server.log.index("Loading safetensors")
        for reloaded in (0, 2):
            for _ in range(8):  # new connections, which go to either API server
                found = scrape(server)
                both = {"0": reloaded, "1": reloaded}
                assert by_engine(found, "layers_mended", fix="reload-padding") == both
            live.post(f"{server.url}/collective_rpc", {"method": "reload_weights"}, 120)
        for fix_id in FIX_IDS:
            assert by_engine(found, "fix_state", fix=fix_id, state="installed") == {"0": 1, "1": 1}
        assert by_engine(found, "dirty_padding_layers", model_name="moepad") == {"0": 0, "1": 0}
        assert min(by_engine(found, "padding_bytes").values()) > 0
        assert not any(sample.name == "vllm:num_requests_running" for sample in found)


def protected(moepad, server):
    server.wait_until_ready()
    done = moepad("status", "--url", f"{server.url}/v1", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)["workers"]


def test_without_dev_mode_an_engine_behind_a_load_balancer_sees_its_peer(serve, moepad):
    case = replace(CASE, tp=1, dp=2)
    flags = ("--data-parallel-rpc-port", str(free_port()), "--data-parallel-rank")
    with serve(case, *flags, "0") as first, serve(case, *flags, "1", name="peer") as second:
        for server in (first, second):
            workers = protected(moepad, server)
            assert [(w["engine"], w["guard"]["verdict"]) for w in workers] == [
                (0, "clean"),
                (1, "clean"),
            ]
        assert any(sample.name == "vllm:num_requests_running" for sample in scrape(first))


@pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")
def test_under_rays_executor(serve, moepad):
    local = {
        "RAY_ADDRESS": "local",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, it keeps Ray on loopback
        "RAY_OVERRIDE_RESOURCES": '{"GPU": 2}',
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        **dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "0,1"),
    }
    with serve(CASE, "--distributed-executor-backend", "ray", **local) as server:
        workers = protected(moepad, server)
        assert [worker["rank"] for worker in workers] == [0, 1]
        assert all(worker["guard"]["verdict"] == "clean" for worker in workers)
        assert "RayWorker" in server.log
