import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import version

import pytest

from moepad.audit.status import Status, fix_status
from moepad.matrix.results import FAILED, CaseResult, Outcome
from moepad.shared.registry import FIX_IDS
from moepad.shared.settings import DISABLE, Settings


def states(done):
    return {fix["id"]: fix["state"] for fix in json.loads(done.stdout)["fixes"]}


def test_an_image_with_the_wheel_is_protected(moepad, needed_fixes):
    done = moepad("status", "--json")
    assert done.returncode == 0
    evidence = {fix["id"]: fix["evidence"] for fix in json.loads(done.stdout)["fixes"]}
    assert (evidence.pop("aiter-intermediate-pad"), set(evidence.values())) == (
        "modelled",
        {"stood in"},
    )
    assert states(done) == {
        fix: "active" if fix in needed_fixes else "fixed-upstream" for fix in FIX_IDS
    }


@pytest.mark.fault("modular-without-dp", "w4a16-bias", "fused-lora-tp1")
def test_a_fix_that_is_off_or_not_loaded_exits_1_with_the_cure(moepad):
    done = moepad("status", VLLM_PLUGINS="moepad_cuda,moepad_load", **{DISABLE: "lora-slice"})
    assert done.returncode == 1
    rows = {" ".join(line.split()[:2]) for line in done.stdout.splitlines()}
    assert {
        "finalize-width active",
        "aiter-intermediate-pad not-loaded",
        "lora-slice disabled",
    } <= rows
    assert "VLLM_PLUGINS=moepad_cuda,moepad_load,moepad_rocm" in done.stdout


@pytest.mark.fault("modular-without-dp", "w4a16-bias")
def test_a_dev_build_with_a_renamed_target(moepad, edited_vllm):
    folder = edited_vllm(
        ("model_executor/layers/fused_moe/modular_kernel.py", "_prepare(", "_dispatch("),
        ("_version.py", repr(version("vllm")), "'0.1.dev1+gabc'"),
    )
    (folder / "vllm-0.1.dev1+gabc.dist-info").mkdir()
    (folder / "vllm-0.1.dev1+gabc.dist-info/METADATA").write_text(
        "Name: vllm\nVersion: 0.1.dev1+gabc\n"
    )
    done = moepad("status", "--json", PYTHONPATH=str(folder))
    assert json.loads(done.stdout)["versions"]["vllm"] == "0.1.dev1+gabc"
    assert done.returncode == 1
    assert states(done)["finalize-width"] == "unrecognised"
    assert states(done)["aiter-intermediate-pad"] == "active"


def test_a_vllm_that_cannot_be_exercised_exits_3(moepad, tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").write_text("raise ImportError('a broken install')")
    done = moepad("status", "--json", PYTHONPATH=str(tmp_path))
    assert (done.returncode, set(states(done).values())) == (3, {"unrecognised"})
    assert "a broken install" in done.stdout


def test_a_probe_that_breaks_for_another_reason_is_not_an_answer():
    broken = Outcome("error", "TypeError", stage="build", hooks={"reload-padding": "installed"})
    result = CaseResult("reload-trtllm", "reload-padding", FAILED, "TypeError", broken, broken)
    found = fix_status("reload-padding", [result])
    assert (found.state, Status([found], {}, Settings()).exit_code) == ("unrecognised", 3)


@pytest.fixture
def mock_server():
    """Gives `reply` to any POST. The server cases ask real engines in the same way."""
    reply = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(reply["code"])
            self.end_headers()
            self.wfile.write(json.dumps(reply["body"]).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", reply
        server.shutdown()


def worker(rank, zero_fill="clean", hook="installed"):
    fix = {"id": "finalize-width", "hook": hook, "problem": "", "layers": 36, "effects": []}
    return {"rank": rank, "workers": 2, "fixes": [fix], "zero_fill": {"layers.0": zero_fill}}


@pytest.mark.parametrize(
    ("code", "peers", "exit_code", "words"),
    [
        (200, [worker(1)], 0, "took effect on 36 layers"),
        (200, [worker(1, "dirty: w2_weight")], 1, "layers.0: dirty: w2_weight"),
        (200, [worker(1, hook="disabled")], 3, "disabled"),
        (200, [], 3, "1 of 2 workers answered"),
        (404, [], 3, "VLLM_SERVER_DEV_MODE=1"),
    ],
)
def test_live_status(moepad, mock_server, code, peers, exit_code, words):
    url, reply = mock_server
    reply.update(code=code, body={"results": [worker(0) | {"peers": peers}]})
    done = moepad("status", "--url", url)
    assert done.returncode == exit_code
    assert words in done.stdout + done.stderr
