"""The benchmark of the slowest rank, and what is written from its stored run."""

import copy
import json
import re

import pytest

from moepad.harness.lanes import Lane
from moepad.harness.process.groups import Group
from moepad.shared.errors import UndeterminedError
from tools import RESULTS, ROOT
from tools.bench import commands, decode_tables, plan, speed, store, tables
from tools.bench.layouts import DECODE, DECODED, LAYOUTS, TOKENS, TimedLayer
from tools.pages import benchmark, speed_chart


@pytest.fixture
def run():
    return json.loads((ROOT / "tests/stored/speed.json").read_text())


@pytest.mark.fault("align-ct-int4-384-tp2")
def test_ep_is_timed_on_its_slowest_rank(cpu_host):
    layout = TimedLayer("Qwen3-30B", 2, "gptq-int4", True)
    [result] = cpu_host.run(Group("rank_bench:with_a_counting_clock", (layout,)))
    assert not result.error, result.log
    found, one = result.value, result.value["us"]["1"]
    assert one["stock"] == one["default"] == one["fast"] == 8
    assert 4.5 < one["ep"] < 8  # the fuller of two ranks, where the mean is 4
    for tokens, floors in found["floor_us"].items():
        experts = floors["ep"] / (found["bytes"]["ep"] / 16)
        assert experts == pytest.approx(found["us"][tokens]["ep"], abs=0.05)
    assert found["acts"] and found["kernels"]["fast"] == "MarlinExperts"
    assert found["layer"] == ["gptq-int4", 256, 384, 2]
    assert (one["tuned"], one["widened"], found["widths"]["widened"]) == (0, 8, 256)


def test_a_smaller_card_times_its_own_kernels_a_few_at_a_time(run):
    assert plan.batches_for(Lane("native", chip="sm_90")) == [LAYOUTS]
    batches = plan.batches_for(Lane("native", chip="sm_86"))
    assert [sum(layout.marlin for layout in batch) for batch in batches] == [5, 5]
    page = "\n".join(speed.tables([each for each in run["alignment"] if each["marlin"]]))
    assert "Qwen3-Next int4, 8 GPUs, Marlin" in page and "Humming" not in page


def test_the_readme_has_the_figures_of_the_stored_run(run):
    assert (len(run["alignment"]), len(run["decoding"])) == (len(LAYOUTS), len(DECODED))
    readme = " ".join((ROOT / "README.md").read_text().split())
    assert [words for words in decode_tables.headline(run) if words not in readme] == []


def test_the_decode_kernel_is_held_to_the_best_stock_time_of_either_measurement(run):
    first = decode_tables.layers(run)[0]
    same = next(each for each in run["alignment"] if speed.Timed(each).title == first.own.title)
    same["us"]["1"]["ep-deep-gemm"] = first.ours(1) / 2
    assert first.gain(1) == pytest.approx(0.5)


def test_a_run_is_compared_with_the_stored_one_layer_by_layer(run):
    later = copy.deepcopy(run)
    later["alignment"][0]["us"]["64"]["ep"] *= 1.25
    later["alignment"].reverse()
    assert store.drift(run, later).endswith("95% within 0.0%, and all within 25.0%.")


def test_a_part_joins_the_stored_run_only_from_the_same_card_and_libraries(run):
    part = {key: run[key] for key in ("device", "versions")} | {"engines": ["new"]}
    assert store.kept(run, part) == run | {"engines": ["new"]}
    assert store.kept(run, part | {"device": "NVIDIA H100 (sm_90)"}) is None
    assert store.kept(run, part | {"versions": run["versions"] | {"flashinfer": None}}) is None


@pytest.mark.parametrize(("part", "words"), [("decoding", "One layer"), ("engines", "A whole")])
def test_a_part_of_a_run_has_its_own_tables(run, part, words):
    own = {key: run[key] for key in ("device", "versions", part)}
    assert re.findall("## (One layer|A whole)", "".join(tables.lines(own))) == [words]


def test_a_part_is_refused_on_a_card_that_cannot_hold_it():
    with pytest.raises(UndeterminedError, match="engines cannot be timed"):
        plan.on_real_kernels(Lane("native", chip="sm_86"), ["engines"])


def test_the_chart_is_that_of_the_stored_run(run, tmp_path):
    def lines(file):
        """How each line rises, whatever room the fonts here leave it."""
        paths = re.findall(r'<path d="(M[^"]*)" clip-path', file.read_text())
        heights = ([float(y) for y in path.split()[2::3]] for path in paths)
        return [(y - ys[0]) / (ys[-1] - ys[0]) for ys in heights for y in ys]

    speed_chart.draw(run, tmp_path / "chart.svg")
    drawn = lines(tmp_path / "chart.svg")
    assert len(drawn) == 8 * len(TOKENS) + len(DECODE)
    assert drawn == pytest.approx(lines(RESULTS / "speed.svg"), abs=1e-3)


def test_a_loss_with_either_routing_ends_the_advice(run):
    def advised():
        return [win.wins_at for win in benchmark.wins(run) if win[:4] == key]

    key, entries = ("int4", "TRITON", "slow", "columns"), run["alignment"]
    assert advised()[0].startswith("1 to")
    times = next(each for each in entries if each["marlin"] and each["acts"])["uniform_us"]["2"]
    times["fast"] = 1.04 * times["default"]
    assert advised()[0].startswith("1 and 4 to")


def test_ep_is_advised_over_fast_only_where_it_beat_the_decode_kernel(run):
    def advised():
        return [w.wins_at for w in benchmark.wins(run) if w[:4] == ("int4", "MARLIN", "fast", "ep")]

    for entry in (each for each in run["alignment"] if each["marlin"]):
        entry["us"]["1"]["ep"] = entry["uniform_us"]["1"]["ep"] = 10
    [decoded] = (each["us"]["1"] for each in run["decoding"] if each["marlin"])
    decoded["fast"] = 20
    assert advised()[0].startswith("1 and")
    decoded["fast"] = 5
    assert not advised()[0].startswith("1 and")


@pytest.mark.needs_vllm
@pytest.mark.parametrize(("lane", "proves"), [("cpu", False), ("native", True)])
def test_the_commands_are_timed_on_the_lane_of_the_run(tmp_path, monkeypatch, lane, proves):
    monkeypatch.setattr("moepad.harness.lanes.list_gpus", lambda: [("NVIDIA H200", "sm_90")])
    monkeypatch.setattr(commands, "IN_PROCESS", {})
    monkeypatch.setattr(commands, "_wall", lambda *_, **__: 1.0)
    monkeypatch.setattr("compileall.compile_dir", lambda *_, **__: None)
    file = tmp_path / "bench.json"
    file.write_text(json.dumps({"lane": lane}))
    commands.main([str(file)])
    run = json.loads(file.read_text())
    assert run["lane"] == lane
    assert any("moepad prove" in what for what in run["commands"]["wall"]) == proves
