import json
from dataclasses import asdict, replace

import pytest

from moepad.audit import revert
from moepad.audit.aiter_intermediate_pad import pin as aiter_pin
from moepad.audit.aiter_intermediate_pad import probe as aiter_probe
from moepad.audit.aiter_intermediate_pad import questions as aiter_revert
from moepad.audit.checklist import Checklist, Item, Question
from moepad.audit.status import FixStatus
from moepad.matrix import environment
from moepad.matrix.cases import BY_ID
from moepad.shared.errors import BadInputError

FIX = aiter_revert.FIX_ID


@pytest.fixture(scope="module")
def results(cpu_host, run_cases):
    cases = [BY_ID[name] for name in aiter_revert.CASE_IDS]
    return {result.id: result for result in run_cases(cpu_host, cases)}


@pytest.fixture(scope="module")
def probes(cpu_host):
    return {
        "faulty": aiter_probe.run_probe(cpu_host, 3),
        "mended": aiter_probe.run_probe(cpu_host, 12, mended_stand_in=True),
    }


@pytest.fixture
def amd_aiter(monkeypatch):
    monkeypatch.setattr(environment, "installed", {"amd-aiter": "0.2.0"}.get)
    monkeypatch.setattr(environment, "require_aiter", lambda: None)


def as_hardware(probe, aiter):
    """A stand-in's counts under the hardware's name, which only a test can do."""
    return replace(probe, lane="mi355x", aiter=aiter)


def with_stock(results, **changes):
    return {
        name: result
        if "situ" in name or not result.ran
        else replace(result, stock=replace(result.stock, **changes))
        for name, result in results.items()
    }


def items(checklist):
    return {item.id: item.result for question in checklist.questions for item in question.items}


def test_the_probe_declares_the_pad_and_tells_a_faulty_aiter_from_a_mended_one(probes):
    counts = {name: (p.pad, p.nan_runs, p.runs, p.problem) for name, p in probes.items()}
    assert counts == {"faulty": (64, 3, 3, ""), "mended": (64, 0, 12, "")}


def test_a_stand_in_is_never_safe_to_revert(results, probes, amd_aiter):
    tidy, bad = with_stock(results, hidden_rows=0), as_hardware(probes["faulty"], "0.1.25")
    for probe, baseline in (
        (probes["mended"], bad),
        (as_hardware(probes["mended"], "0.2.0"), probes["faulty"]),
    ):
        found = aiter_revert.checklist(tidy, probe, baseline, None)
        assert (found.verdict, found.exit_code) == ("unknown", 3)


@pytest.mark.parametrize(
    ("change", "verdict", "item"),
    [
        ({}, "safe-to-revert", None),
        ({"probe": {"nan_runs": 1}}, "keep", "probe"),
        ({"probe": {"problem": "off by 30%"}}, "keep", "probe"),
        ({"probe": {"runs": 11}}, "unknown", "probe"),
        ({"probe": {"pad": 0}}, "unknown", "probe"),
        ({"baseline": {"runs": 30, "nan_runs": 1}}, "unknown", "probe"),
        ({"baseline": None}, "unknown", "baseline"),
        ({"baseline": {"nan_runs": 0}}, "keep", "baseline"),
        ({"baseline": {"aiter": "0.2.0"}}, "keep", "baseline"),
        ({"pin": "v0.1.25"}, "keep", "pin"),
        ({"pin": "main"}, "unknown", "pin"),
        ({"stock": {"hidden_rows": 192}}, "keep", "live-rows"),
        ({"stock": {"pads": [(0, 64)]}}, "keep", "unchanged"),
    ],
)
def test_every_item_can_stop_a_revert(results, probes, amd_aiter, change, verdict, item):
    probe = replace(as_hardware(probes["mended"], "0.2.0"), **change.get("probe", {}))
    baseline = None
    if (edits := change.get("baseline", {})) is not None:
        baseline = replace(as_hardware(probes["faulty"], "0.1.25"), **edits)
    stock = with_stock(results, **{"hidden_rows": 0, **change.get("stock", {})})
    found = aiter_revert.checklist(stock, probe, baseline, change.get("pin", "v0.2.0"))
    assert found.verdict == verdict
    assert [i.id for i in found.questions[1].items if i.result != "pass"] == [item] * bool(item)


def test_it_is_redundant_only_when_every_kind_gets_0(results, probes):
    zeros = with_stock(results, pads=[(128, 0)])
    assert aiter_revert.checklist(zeros, probes["faulty"], None, None).verdict == "redundant"
    one_left = aiter_revert.checklist(
        zeros | {"w4a4": results["w4a4"]}, probes["faulty"], None, None
    )
    assert (items(one_left)["w4a16"], items(one_left)["w4a4"]) == ("pass", "fail")
    assert one_left.exit_code != 0


@pytest.mark.parametrize(
    ("line", "version", "result"),
    [
        ('ARG AITER_BRANCH="v0.1.25"', "0.1.25+rocm7.2", "pass"),
        ("arg AITER_BRANCH=v0.1.2 # old", "0.1.25", "fail"),
        ("ARG AITER_BRANCH='6af8b687'", "0.1.9.dev3+g6af8b68.d2026", "pass"),
        ("ARG AITER_BRANCH=6af8b687", "0.1.9.dev3+gabcdef0", "fail"),
        ("ARG AITER_BRANCH=6af8b687", "0.1.9", "unknown"),
        ("ARG AITER_BRANCH=v0.1.25", None, "unknown"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_pin(tmp_path, line, version, result, encoding):
    others = ["# ARG AITER_BRANCH=v9", "ARG AITER_BRANCH", "ENV AITER_BRANCH=${AITER_BRANCH}"]
    text = "\r\n".join([line, *others])
    (tmp_path / "Dockerfile").write_text(text, encoding)
    assert (
        aiter_pin.compare_pin(aiter_pin.read_pin(tmp_path / "Dockerfile"), version).result == result
    )


def test_unusable_files_are_named(tmp_path):
    (tmp_path / "file").write_text('{"schema": 1, "probe": null}')
    with pytest.raises(BadInputError, match="it sets none"):
        aiter_pin.read_pin(tmp_path / "file")
    with pytest.raises(BadInputError, match="holds no AITER probe"):
        aiter_probe.read_baseline(tmp_path / "file")


def test_the_steps_keep_what_is_still_needed():
    going = [Checklist(FIX, [Question("safe-to-revert", "", [Item("", "", "pass", "")])])]
    needed = [FixStatus(FIX, "active", True, ""), FixStatus("reload-padding", "active", True, "")]
    text = " ".join(revert.steps(going, needed))
    for words in (
        f"Add {FIX} to",
        "Unset VLLM_MOEPAD_AITER_SCOPE",
        "reload-padding must",
        "Restart",
    ):
        assert words in text
    assert "uninstall" not in text
    assert "pip uninstall" in " ".join(revert.steps(going, needed[:1]))


def test_a_report_serves_as_the_next_baseline(audit, tmp_path):
    done = audit("revert-check", FIX, "--json")
    (tmp_path / "baseline.json").write_text(done.stdout)
    probe = aiter_probe.read_baseline(tmp_path / "baseline.json")
    assert asdict(probe) == json.loads(done.stdout)["probe"]


@pytest.mark.fault("gpt-oss-aiter-tp1", "reload-trtllm")
def test_markdown_ticks_only_passes(audit):
    done = audit("revert-check", FIX, "--markdown")
    ticks = [line for line in done.stdout.splitlines() if line.startswith("- [")]
    assert all(line.startswith("- [x]") == ("**pass**" in line) for line in ticks)
    assert any("192 in gpt-oss-aiter-tp1" in line for line in ticks)
    assert "reload-padding" in ticks[-1]
