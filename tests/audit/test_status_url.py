"""`status --url` against replies that no real server should give. tests/guard asks real ones."""

import contextlib
import itertools
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from moepad.audit import servers
from moepad.audit.http import MOST_BYTES
from moepad.cli.main import main
from moepad.shared import gauges
from moepad.shared.registry import FIX_IDS


@pytest.fixture
def status(capsys, monkeypatch):
    """Serves `rpc` and `metrics`, each a code and its chunks, and runs the command against them."""
    replies, seen = {}, []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            seen.append((self.path, self.headers["Authorization"]))
            reply = replies.get(self.path) or (404, [])
            code, chunks = reply() if callable(reply) else reply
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


def judged(verdict="clean", proof="not-run"):
    return {"verdict": verdict, "findings": [], "proof": proof}


def worker(rank, zero_fill="clean", hook="installed", ids=FIX_IDS, **more):
    fixes = [{"id": name, "hook": hook, "problem": "", "layers": 36, "effects": []} for name in ids]
    own = {"rank": rank, "workers": 2, "fixes": fixes, "zero_fill": {"layers.0": zero_fill}}
    return own | {"engine": 0, "padding_bytes": 7, "dummy_weights": False, "guard": judged()} | more


def answer(*peers, **changes):
    return 200, [json.dumps({"results": [worker(0) | {"peers": peers} | changes]}).encode()]


def exposed(*workers, verdict="clean", proof="not-run", **server):
    guard = judged(verdict, proof)
    whole = [each | {"guard": guard} for each in workers]
    lines = []
    for name, labels, value in gauges.samples(whole, 2):
        pairs = ",".join(f'{key}="{text}"' for key, text in (server | labels).items())
        lines.append(f"{gauges.PREFIX}{name}{{{pairs}}} {value}\n".encode())
    return 200, lines


@pytest.mark.parametrize(
    ("peers", "code", "words"),
    [
        ([worker(1)], 0, "took effect on 36 layers"),
        ([worker(1, "dirty: w2_weight")], 1, "1 dirty"),
        ([worker(1, hook="unrecognised")], 0, "unrecognised"),  # the verdict says it is not needed
        ([worker(1, dummy_weights=True)], 3, "--load-format dummy"),
        ([], 3, "1 of 2 workers answered"),
    ],
)
def test_metrics_and_dev_mode_say_the_same(status, peers, code, words):
    metrics = exposed(worker(0), *peers)
    for found in (status(rpc=answer(*peers), metrics=metrics), status(metrics=metrics)):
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
        ("unknown", "right", 3),
        ("mended", "right", 0),
        ("mended", "broken", 1),
    ],
)
def test_a_server_that_nothing_judged_is_not_called_protected(status, verdict, proof, code):
    found, text = status(metrics=exposed(worker(0), worker(1), verdict=verdict, proof=proof))
    assert (found, "Protected." in text) == (code, code == 0)


def test_a_server_without_our_metrics_is_asked_nothing_else(status):
    code, text = status(rpc=answer(worker(1)))
    assert code == 3 and "the plugin is not loaded" in text
    assert [path for path, _ in status.seen] == ["/metrics"]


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
def test_a_malformed_reply_does_not_stand_for_a_silent_worker(status, reply):
    code, text = status(rpc=reply, metrics=exposed(worker(0)))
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


def test_the_deadline_holds_for_reading_the_metrics_too(status, monkeypatch):
    """Each look at the clock takes a second."""
    monkeypatch.setattr(servers, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    code, text = status("--timeout", "30", metrics=(200, whole() + [RUNNING] * 1000))
    assert code == 3 and "could not be read within 30 s" in text


@pytest.mark.parametrize(
    "url", ["http://me:s3cret@127.0.0.1:1", "me:s3cret@127.0.0.1:1", "ftp://me:s3cret@127.0.0.1"]
)
def test_a_password_in_the_address_is_not_shown(url, capsys):
    assert main(["status", "--url", url]) == 2
    assert "s3cret" not in "".join(capsys.readouterr())


def test_escape_codes_stay_out_of_the_terminal(status):
    reply = answer(worker(1, "dirty: \x1b]0;x\x07\x9b2J\u202e\nProtected."))
    text = status(rpc=reply, metrics=(200, whole()))[1]
    assert "layers.0: dirty" in text
    assert all(line.isprintable() and line != "Protected." for line in text.split("\n"))


def test_a_v1_suffix_and_a_newline_after_the_key_are_forgiven(status):
    assert status(metrics=(200, whole()), suffix="/v1/", key="secret\n")[0] == 0
    assert {key for _, key in status.seen} == {"Bearer secret"}
    code, text = status(key="sec\nret")
    assert code == 2 and "sec" not in text.replace("second", "")


def whole(**given):
    return exposed(worker(0), worker(1), **given)[1]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("bad", "good", "named"),
    [
        ({"model_name": "a"}, {"model_name": "b"}, "a: "),
        ({"model_name": "m", "pod": "0"}, {"model_name": "m", "pod": "1"}, "m pod=0: "),
        ({"model_name": "m"}, {"model_name": "m"}, ": "),
    ],
    ids=["two models", "two replicas", "one name twice"],
)
def test_every_server_in_the_answer_counts(status, bad, good, named, order):
    def both(verdict):
        first, second = [whole(verdict=verdict, **bad), whole(**good)][::order]
        return 200, first + second

    code, text = status(metrics=both("broken"))
    assert code == 1 and f"{named}the guard found the layout broken" in text
    assert [status(metrics=both(verdict))[0] for verdict in ("unknown", "mended")] == [3, 0]
    said = json.loads(status("--json", metrics=both("broken"))[1])
    assert [each["protected"] for each in said["servers"]] == [False, True][::order]
    assert not said["protected"]


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (b'vllm:num_requests_running{engine="0",model_name="b"} 0', 3),
        (b'vllm:moepad_workers{model_name="b"} 2', 3),
        (b'vllm:request_success_total{finished_reason="stop",model_name="a"} 7', 0),
    ],
    ids=["no plugin", "no worker's answer", "the same server"],
)
def test_a_server_that_says_nothing_of_the_plugin_counts_too(status, line, code):
    found, text = status(metrics=(200, [*whole(model_name="a"), line]))
    assert (found, "\nb: " in text) == (code, code == 3)


RUNNING = b'vllm:num_requests_running{engine="0",model_name="m"} 0\n'


def test_a_replica_without_the_plugin_counts_under_the_same_name(status):
    sound = [*whole(model_name="m"), RUNNING]
    assert status(metrics=(200, sound * 2))[0] == 0
    code, text = status(metrics=(200, [*sound, RUNNING]))
    assert code == 3 and "m (2): it has no moepad metrics" in text


@pytest.mark.parametrize("bare", [[RUNNING], []], ids=["with vLLM's metrics", "with none"])
def test_a_replica_without_the_plugin_counts_behind_a_load_balancer(status, bare):
    sound = [*whole(model_name="m"), RUNNING]
    in_turn = itertools.cycle([sound, sound, bare])
    code, text = status(metrics=lambda: (200, next(in_turn)))
    assert code == 3 and "(another replica): it has no moepad metrics" in text


def test_dev_mode_and_the_metrics_are_both_heard(status):
    sound, dirty = answer(worker(1)), answer(worker(1, "dirty: w2_weight"))
    for other in ([], whole(model_name="b")):
        broken, fine = (whole(model_name="a", verdict=v) + other for v in ("broken", "clean"))
        assert status(rpc=sound, metrics=(200, broken))[0] == 1
        assert status(rpc=sound, metrics=(200, fine))[0] == 0
        code, text = status(rpc=dirty, metrics=(200, fine))
        assert code == 1 and "layers.0: dirty: w2_weight" in text


def test_a_wheel_that_lacks_a_fix_is_not_called_protected(status):
    few = [worker(rank, ids=FIX_IDS[:-1]) for rank in range(2)]
    code, text = status(metrics=exposed(*few))
    assert code == 3 and f"lacks {FIX_IDS[-1]}" in text
    assert status(metrics=exposed(*few, verdict="no-moe-layers"))[0] == 0


@pytest.mark.parametrize("said", ["401 Unauthorized", "403 Forbidden", "500 Internal", "503 Serv"])
def test_an_http_error_is_reported_as_itself(status, said):
    failure = (int(said[:3]), [])
    for path, (code, text) in (
        ("/metrics", status(metrics=failure)),
        ("/metrics", status(metrics=failure, rpc=answer(worker(1)))),
    ):
        assert code == 3 and f"{path} answered {said}" in text and "plugin" not in text


@pytest.mark.parametrize(
    "verdict", ["clean", "mended", "no-moe-layers", "broken", "unknown", "off", "not-run"]
)
def test_an_alert_selects_each_verdict_that_is_not_protected(status, verdict):
    [group] = yaml.safe_load((Path(__file__).parents[2] / "docs/alerts.yml").read_text())["groups"]
    rules = " ".join(rule["expr"] for rule in group["rules"])
    selectors = re.findall(gauges.PREFIX + r'guard_verdict\{verdict=~?"(.*?)"\}', rules)
    fires = any(re.fullmatch(selector, verdict) for selector in selectors)
    assert fires == (status(metrics=(200, whole(verdict=verdict)))[0] != 0)
