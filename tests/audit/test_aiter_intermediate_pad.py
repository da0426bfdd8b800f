import json
from dataclasses import asdict, replace

import pytest

from moepad.audit import revert
from moepad.audit.aiter_intermediate_pad import pin as aiter_pin
from moepad.audit.aiter_intermediate_pad import probe as aiter_probe
from moepad.audit.aiter_intermediate_pad import questions as aiter_revert
from moepad.audit.aiter_intermediate_pad import trials
from moepad.audit.checklist import Checklist, Item, Question
from moepad.audit.status import FixStatus
from moepad.harness import aiter_tuning, environment
from moepad.matrix.cases import BY_ID, DEEPSEEK_V41
from moepad.shared.errors import BadInputError
from tools.bench import plan, tables

FIX = aiter_revert.FIX_ID
TILE_64, SWIZZLE = aiter_tuning.FAULTY
RETUNED = "flydsl_moe1_afp8_wfp4_bf16_t32x128x256_w4_gui_fp8"
PINNED = ["probe-tile-64", "probe-xcd-swizzle"]


@pytest.fixture(scope="module")
def results(cpu_host, run_cases):
    cases = [BY_ID[name] for name in aiter_revert.CASE_IDS]
    return {result.id: result for result in run_cases(cpu_host, cases)}


@pytest.fixture(scope="module")
def probes(cpu_host, tmp_path_factory):
    """A retuned AITER has a table without the faulty kernels. A deaf one heeds no table."""

    def with_variables(variables):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return aiter_probe.run_probe(cpu_host, 1)

    table = tmp_path_factory.mktemp("retuned") / "tuned_fmoe.csv"
    wide = replace(TILE_64, tokens=(1, 64), stage1=RETUNED)
    layer = replace(DEEPSEEK_V41, intermediate=576)
    return {
        "faulty": aiter_probe.run_probe(cpu_host, 2),
        "mended": aiter_probe.run_probe(cpu_host, 2, mended_stand_in=True),
        "retuned": with_variables(aiter_tuning.pin(table, layer, [wide])),
        "deaf": with_variables({aiter_tuning.BYPASS: "1"}),
    }


@pytest.fixture
def amd_aiter(monkeypatch):
    monkeypatch.setattr(environment, "installed", {"amd-aiter": "0.2.0"}.get)
    monkeypatch.setattr(environment, "require_aiter", lambda: None)


def as_hardware(probe, aiter, runs=12):
    """A stand-in's counts, scaled up, under the hardware's name, which only a test can do."""

    def scaled(trial):
        return replace(trial, runs=runs, nan_runs=runs * trial.nan_runs // trial.runs)

    pinned = {name: scaled(trial) for name, trial in probe.pinned.items()}
    return replace(scaled(probe), lane="mi355x", aiter=aiter, pinned=pinned)


def edited(probe, pinned=None, **changes):
    """`pinned` has the changes to each pinned trial."""
    trials = {name: replace(t, **(pinned or {}).get(name, {})) for name, t in probe.pinned.items()}
    return replace(probe, pinned=trials, **changes)


def with_stock(results, **changes):
    return {
        name: result
        if "situ" in name or not result.ran
        else replace(result, stock=replace(result.stock, **changes))
        for name, result in results.items()
    }


def items(checklist):
    return {item.id: item.result for question in checklist.questions for item in question.items}


def test_the_probe_declares_the_pad_and_finds_nan_only_where_a_faulty_kernel_runs(probes):
    trials = {name: (probe, *probe.pinned.values()) for name, probe in probes.items()}
    assert {(t.pad, t.problem) for each in trials.values() for t in each} == {(64, "")}
    assert {name: [t.nan_tokens for t in each] for name, each in trials.items()} == {
        "faulty": [[1, 64], [1], [64]],
        "mended": [[], [], []],
        "retuned": [[], [1], [64]],
        "deaf": [[], [], []],
    }
    assert probes["retuned"].kernels[RETUNED] == [1, 64]
    assert probes["mended"].pinned[SWIZZLE.id].kernels[SWIZZLE.stage1] == [64]


@pytest.mark.parametrize(
    ("name", "verdict", "result", "words"),
    [
        ("mended", "safe-to-revert", "pass", "NaN in 0 of 12"),
        ("retuned", "keep", "fail", "NaN in 12 of 12"),
        ("deaf", "unknown", "unknown", "cannot tell"),
    ],
)
def test_only_a_mended_aiter_passes_though_each_ones_table_gives_no_nan(
    results, probes, amd_aiter, name, verdict, result, words
):
    probe, bad = as_hardware(probes[name], "0.2.0"), as_hardware(probes["faulty"], "0.1.25")
    found = aiter_revert.checklist(with_stock(results, hidden_rows=0), probe, bad, None)
    assert (found.verdict, items(found)["probe"]) == (verdict, "pass")
    by_id = {item.id: item for item in found.questions[1].items}
    for item, tuning in zip(PINNED, aiter_tuning.FAULTY, strict=True):
        assert by_id[item].result == result
        assert words in by_id[item].evidence and tuning.stage1 in by_id[item].evidence


def test_a_baseline_needs_its_pinned_kernels_to_fail_or_else_its_own_table(probes):
    def result(baseline):
        return trials.baseline_item(as_hardware(probes["mended"], "0.2.0"), baseline).result

    bad = {name: as_hardware(probe, "0.1.25") for name, probe in probes.items()}
    assert list(map(result, bad.values())) == ["pass", "fail", "pass", "unknown"]
    unpinned = [replace(bad[name], pinned={}) for name in ("faulty", "retuned")]
    assert list(map(result, unpinned)) == ["pass", "fail"]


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
        ({}, "safe-to-revert", ""),
        ({"probe": {"nan_runs": 1}}, "keep", "probe"),
        ({"probe": {"problem": "off by 30%"}}, "keep", "probe"),
        ({"probe": {"runs": 11}}, "unknown", "probe"),
        ({"probe": {"pad": 0}}, "unknown", "probe"),
        ({"probe": {"pinned": {"tile-64": {"nan_runs": 1}}}}, "keep", PINNED[0]),
        ({"probe": {"pinned": {"xcd-swizzle": {"runs": 11}}}}, "unknown", PINNED[1]),
        ({"probe": {"pinned": {"xcd-swizzle": {"kernels": {}}}}}, "unknown", PINNED[1]),
        (
            {"probe": {"pinned": {"tile-64": {"kernels": {TILE_64.stage1: [1], "other": [1]}}}}},
            "unknown",
            PINNED[0],
        ),
        (
            {"baseline": {"pinned": {"tile-64": {"runs": 30, "nan_runs": 1}}}},
            "unknown",
            " ".join(["probe", *PINNED]),
        ),
        ({"baseline": None}, "unknown", "baseline"),
        ({"baseline": {"pinned": {"tile-64": {"nan_runs": 0}}}}, "keep", "baseline"),
        ({"baseline": {"aiter": "0.2.0"}}, "keep", "baseline"),
        ({"pin": "v0.1.25"}, "keep", "pin"),
        ({"pin": "main"}, "unknown", "pin"),
        ({"stock": {"hidden_rows": 192}}, "keep", "live-rows"),
        ({"stock": {"pads": [(0, 64)]}}, "keep", "unchanged"),
    ],
)
def test_every_item_can_stop_a_revert(results, probes, amd_aiter, change, verdict, item):
    probe = edited(as_hardware(probes["mended"], "0.2.0"), **change.get("probe", {}))
    baseline = None
    if (edits := change.get("baseline", {})) is not None:
        baseline = edited(as_hardware(probes["faulty"], "0.1.25"), **edits)
    stock = with_stock(results, **{"hidden_rows": 0, **change.get("stock", {})})
    found = aiter_revert.checklist(stock, probe, baseline, change.get("pin", "v0.2.0"))
    assert found.verdict == verdict
    assert [i.id for i in found.questions[1].items if i.result != "pass"] == item.split()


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
    counts = {"lane": "mi355x", "aiter": "1", "runs": 2, "nan_runs": 2, "pad": 64}
    for probe in (None, counts | {"nan_runs": 3}, counts | {"pinned": {"tile-64": 1}}):
        (tmp_path / "file").write_text(json.dumps({"schema": 1, "probe": probe}))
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
    assert TILE_64.stage1 in probe.pinned[TILE_64.id].kernels


def test_the_benchmark_runs_both_settings_on_both_tables(cpu_host):
    found = plan.time_aiter_pad(cpu_host, 2, sizes=(1, 16), widths=(288,))
    assert [list(found[key][288]) for key in found] == [[1, 16], [1]]
    pinned = found["aiter_pad_pinned"][288][1]
    assert (pinned["pad"], pinned["kernels"]) == (64, [TILE_64.stage1, TILE_64.stage2])
    assert f"- Ran at 1: {TILE_64.stage1}, {TILE_64.stage2}" in tables.aiter_pad(found)


@pytest.mark.fault("gpt-oss-aiter-tp1", "reload-trtllm")
def test_markdown_ticks_only_passes(audit):
    done = audit("revert-check", FIX, "--markdown")
    ticks = [line for line in done.stdout.splitlines() if line.startswith("- [")]
    assert all(line.startswith("- [x]") == ("**pass**" in line) for line in ticks)
    assert any("192 in gpt-oss-aiter-tp1" in line for line in ticks)
    assert "reload-padding" in ticks[-1]
