"""The benchmark of the slowest rank, and what is written from its stored run."""

import copy
import json
import re
from pathlib import Path

import pytest

from moepad.bench import plan, speed
from moepad.bench.layouts import LAYOUTS, TOKENS, Layout
from moepad.matrix.lanes import Lane
from moepad.matrix.process.groups import Group

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run():
    return json.loads((ROOT / "tests/stored/speed.json").read_text())


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "ci")
    import speed_chart
    import speed_page

    return speed_page, speed_chart


@pytest.mark.fault("align-ct-int4-384-tp2")
def test_ep_is_timed_on_its_slowest_rank_and_released_fields_remain(cpu_host):
    layout = Layout("Qwen3-30B", 2, "gptq-int4", True)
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


def test_the_docs_the_readme_and_the_advice_are_those_of_the_stored_run(run, scripts):
    page, chart = scripts
    assert len(run["alignment"]) == len(LAYOUTS)
    assert "\n".join(page.page(run)) in (ROOT / "docs/speed.md").read_text()
    assert "\n".join(page.costs(run)) in (ROOT / "docs/cost.md").read_text()
    assert page.advice(run) == page.ADVICE.read_text()
    assert "\n".join(chart.headline(run)) in (ROOT / "README.md").read_text()


def test_a_run_is_compared_with_the_stored_one_layer_by_layer(run, scripts):
    later = copy.deepcopy(run)
    later["alignment"][0]["us"]["64"]["ep"] *= 1.25
    later["alignment"].reverse()
    assert scripts[0].drift(run, later).endswith("95% within 0.0%, and all within 25.0%.")


def test_the_chart_is_that_of_the_stored_run(run, scripts, tmp_path):
    def lines(file):
        """How each line rises, whatever room the fonts here leave it."""
        paths = re.findall(r'<path d="(M[^"]*)" clip-path', file.read_text())
        heights = ([float(y) for y in path.split()[2::3]] for path in paths)
        return [(y - ys[0]) / (ys[-1] - ys[0]) for ys in heights for y in ys]

    scripts[1].draw(run, tmp_path / "chart.svg")
    drawn = lines(tmp_path / "chart.svg")
    assert len(drawn) == 8 * len(TOKENS)
    assert drawn == pytest.approx(lines(ROOT / "docs/speed.svg"), abs=1e-3)


def test_a_loss_with_either_routing_misses_the_target_and_ends_the_advice(run, scripts):
    def advised():
        return [win.wins_at for win in scripts[0].wins(run) if win[:4] == key]

    key, entries = ("int4", "TRITON", "slow", "columns"), run["alignment"]
    assert advised()[0].startswith("1 to") and list(speed.targets(entries).values())[1]
    times = next(each for each in entries if each["marlin"] and each["acts"])["uniform_us"]["2"]
    times["fast"] = 1.04 * times["default"]
    assert advised()[0].startswith("1 and 4 to") and not list(speed.targets(entries).values())[1]
