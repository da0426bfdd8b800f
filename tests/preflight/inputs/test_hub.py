"""Hub ids, through the real huggingface_hub, against a server on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

pytest.importorskip("huggingface_hub")


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.add(self.path)
        body = self.server.files.get(self.path)
        self.send_response(404 if body is None else 200)
        if body is None:
            known = self.path.startswith("/org/model/")
            self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
        else:
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.asked = {}, set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def ask(hub, tmp_path):
    """A process of its own, because huggingface_hub reads its variables at import."""

    def ask(repo, offline=False):
        env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        env |= {
            "HF_HOME": str(tmp_path / "hf"),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_OFFLINE": str(int(offline)),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-m", "moepad", "check", repo, "--gpu", "b200", "--json"]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    return ask


@pytest.mark.parametrize("format", ["nvfp4", "bf16"])
def test_fetches_only_configs_and_then_works_offline(hub, ask, model, format):
    config, quant = (f"/org/model/resolve/main/{n}config.json" for n in ("", "hf_quant_"))
    hub.files[config] = (model("nemotron-3-nano bf16") / "config.json").read_bytes()
    if format == "nvfp4":
        hub.files[quant] = b'{"quantization": {"quant_algo": "NVFP4"}}'
    online = ask("org/model")
    assert json.loads(online.stdout)["model"]["format"] == format
    assert hub.asked == {config, quant}
    hub.asked.clear()
    assert ask("org/model", offline=True).stdout == online.stdout
    assert not hub.asked


def test_unknown_repository(ask):
    result = ask("org/absent")
    assert result.returncode == 2 and "neither a local path nor a Hub repository" in result.stderr


def test_offline_and_not_cached(ask):
    result = ask("org/model", offline=True)
    assert result.returncode == 3 and "HF_HUB_OFFLINE is set" in result.stderr


def test_without_the_hub_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    code, _, err = run("org/model", "--gpu b200")
    assert code == 3 and "pip install huggingface_hub" in err
