"""`status --url` against replies that no real server should give. tests/guard asks real ones."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from moepad.cli.main import main
from moepad.matrix.http import MOST_BYTES
from moepad.shared import gauges


@pytest.fixture
def status(capsys, monkeypatch):
    """Serves `rpc` and `metrics`, each a code and its chunks, and runs the command against them."""
    replies, seen = {}, []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            seen.append((self.path, self.headers["Authorization"]))
            code, chunks = replies.get(self.path) or (404, [])
            self.send_response(code)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            with contextlib.suppress(OSError):
                for chunk in chunks:
                    self.wfile.write(chunk)

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def run(*flags, rpc=None, metrics=None, suffix="", key=""):
            monkeypatch.setenv("VLLM_API_KEY", key)
            replies.update({"/collective_rpc": rpc, "/metrics": metrics})
            url = f"http://127.0.0.1:{server.server_port}{suffix}"
            code = main(["status", "--url", url, *flags])
            return code, "".join(capsys.readouterr())

        run.seen = seen
        yield run
        server.shutdown()


def worker(rank, zero_fill="clean", hook="installed", **more):
    fix = {"id": "finalize-width", "hook": hook, "problem": "", "layers": 36, "effects": []}
    return {"rank": rank, "workers": 2, "fixes": [fix], "zero_fill": {"layers.0": zero_fill}} | more


def answer(*peers, **changes):
    return 200, [json.dumps({"results": [worker(0) | {"peers": peers} | changes]}).encode()]


def exposed(*workers, verdict="clean", proof="not-run"):
    guard = {"verdict": verdict, "findings": [], "proof": proof}
    whole = [each | {"engine": 0, "padding_bytes": 7, "guard": guard} for each in workers]
    lines = []
    for name, labels, value in gauges.samples(whole, 2):
        pairs = ",".join(f'{key}="{text}"' for key, text in labels.items())
        lines.append(f"{gauges.PREFIX}{name}{{{pairs}}} {value}\n".encode())
    return 200, lines


@pytest.mark.parametrize(
    ("peers", "code", "words"),
    [
        ([worker(1)], 0, "took effect on 36 layers"),
        ([worker(1, "dirty: w2_weight")], 1, "1 dirty"),
        ([worker(1, hook="disabled")], 3, "disabled"),
        ([], 3, "1 of 2 workers answered"),
    ],
)
def test_metrics_and_an_older_wheels_dev_mode_say_the_same(status, peers, code, words):
    for found in (status(rpc=answer(*peers)), status(metrics=exposed(worker(0), *peers))):
        assert found[0] == code and words in found[1]


def test_a_broken_verdict_is_not_protected(status):
    code, text = status(metrics=exposed(worker(0), worker(1), verdict="broken"))
    assert code == 1 and "NOT protected" in text


@pytest.mark.parametrize(
    ("verdict", "proof", "code"),
    [
        ("unknown", "not-run", 3),
        ("off", "not-run", 3),
        ("not-run", "unknown", 3),
        ("unknown", "right", 0),
    ],
)
def test_a_server_that_nothing_judged_is_not_called_protected(status, verdict, proof, code):
    found, text = status(metrics=exposed(worker(0), worker(1), verdict=verdict, proof=proof))
    assert (found, "Protected." in text) == (code, code == 0)


def test_a_server_with_neither_names_the_cure(status):
    code, text = status()
    assert code == 3 and "VLLM_SERVER_DEV_MODE=1" in text


@pytest.mark.parametrize(
    "reply",
    [
        answer(worker(1, fixes=[]), fixes=[]),
        answer(worker(1), zero_fill=None),
        answer(worker(1), zero_fill={"layers.0": 3}),
        answer(worker(1, fixes=[{"id": "finalize-width"}])),
        answer(worker(7)),
        answer(worker(1), guard=[]),
        (200, [b'{"results": []}']),
        (200, [b"[" * 100_000]),
        (200, [b"\xff\xfe\xfd"]),
        (200, [b" " * 2**20] * (MOST_BYTES // 2**20 + 1)),
    ],
    ids=lambda _: "",
)
def test_a_malformed_reply_is_never_protected(status, reply):
    code, text = status(rpc=reply)
    assert code == 3 and "Protected." not in text


def test_metrics_with_a_gauge_missing_are_never_protected(status):
    _, lines = exposed(worker(0), worker(1))
    for name in (b"dirty", b"fix_state", b"guard", b"workers{"):
        assert status(metrics=(200, [line for line in lines if name not in line]))[0] == 3


def test_a_redirect_is_not_followed(status):
    code, text = status(metrics=(302, []), rpc=(307, []), key="secret")
    assert code == 3 and "redirect" in text
    assert [path for path, _ in status.seen] == ["/metrics"]


def test_a_slow_drip_ends_at_the_deadline(status):
    left = list(range(100))
    drip = (time.sleep(0.1) or b" " for _ in range(100) if left.pop() >= 0)
    code, text = status("--timeout", "1", metrics=(200, drip))
    assert code == 3 and "within 1 s" in text
    assert left  # it did not wait for the end


def test_escape_codes_stay_out_of_the_terminal(status):
    text = status(rpc=answer(worker(1, "dirty: \x1b]0;x\x07\x9b2J\u202e\nProtected.")))[1]
    assert all(line.isprintable() and line != "Protected." for line in text.split("\n"))


def test_a_v1_suffix_and_a_newline_after_the_key_are_forgiven(status):
    assert status(rpc=answer(worker(1)), suffix="/v1/", key="secret\n")[0] == 0
    assert {key for _, key in status.seen} == {"Bearer secret"}
    code, text = status(key="sec\nret")
    assert code == 2 and "sec" not in text.replace("second", "")
