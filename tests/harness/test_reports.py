import json
from xml.etree import ElementTree

import pytest

from moepad.harness import report_formats
from moepad.harness.results import FAILED, CaseResult, LaneReport, Outcome
from moepad.shared.settings import STRICT

OK = Outcome("ok", "within 0.2%")


def save(path, lane, *cases):
    report = LaneReport(lane, "a device", 1, {"vllm": "0.32.0", "aiter": None}, list(cases))
    path.write_text(json.dumps(report.as_json()))
    return path


def test_lanes_merge_with_real_stood_in_and_not_run_apart(moepad, tmp_path):
    stood_in = [CaseResult(name, "fix", "mended", "", OK, OK, [], ["a kernel"]) for name in "ab"]
    real = [
        CaseResult("a", "fix", "mended", "", OK, OK),
        CaseResult("b", "fix", "not run", "2 GPUs"),
    ]
    done = moepad(
        "report", save(tmp_path / "1", "cpu", *stood_in), save(tmp_path / "2", "b200", *real)
    )
    assert done.returncode == 0
    assert done.stdout.splitlines()[:4] == [
        "| Case | Fix | cpu | b200 | mi355x |",
        "| --- | --- | --- | --- | --- |",
        "| a | fix | mended (stood in) | **mended** (real) | _not run_ |",
        "| b | fix | mended (stood in) | _not run: 2 GPUs_ | _not run_ |",
    ]
    assert "**mi355x**: no report" in done.stdout


def test_a_failure_fails_the_summary_and_cannot_break_its_table(moepad, tmp_path):
    failed = CaseResult("a|b", "fix", FAILED, "x |\n<b>\x1b[31m")
    done = moepad("report", save(tmp_path / "r", "cpu", failed))
    assert done.returncode == 1
    assert r"FAILED a\|b: x \| \<b\>" + "\n" in done.stdout


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read"),
        ("", "is not JSON"),
        ("[1]", "no `schema`"),
        ('{"schema": 9}', "has schema 9"),
        ('{"schema": 1}', "it has no 'cases'"),
        ('{"schema": 1, "cases": [{"id": 3}]}', "its id is a int"),
    ],
)
def test_a_bad_report_is_named(moepad, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "r.json").write_text(content)
    done = moepad("report", tmp_path / "r.json")
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


def test_a_report_with_later_fields_and_another_encoding_still_opens(tmp_path):
    path = save(tmp_path / "r", "cpu", CaseResult("a", "fix", "mended", "", OK, OK))
    before, data = report_formats.read_report(path), json.loads(path.read_text())
    data["later"] = data["cases"][0]["later"] = data["cases"][0]["stock"]["later"] = 1
    path.write_text(json.dumps(data), encoding="utf-16")
    assert report_formats.read_report(path) == before


def test_junit_marks_failures_skips_and_a_run_of_only_skips():
    skipped = CaseResult("a", "fix", "not run", "2 GPUs")
    failed = CaseResult("b", "fix", FAILED, "why", OK, Outcome("error", "", log="\x1b[0mlog\x00"))
    both, none = (
        ElementTree.fromstring(report_formats.junit(LaneReport("b200", "B200", 1, {}, cases)))
        for cases in ([skipped, failed], [skipped])
    )
    assert (both.get("failures"), both.get("skipped")) == ("1", "1")
    assert both.find("testcase/failure").text == "log"
    assert none.get("errors") == "1"


@pytest.mark.parametrize(
    ("args", "env", "cause"),
    [
        (["verify", "typo"], {}, "valid: finalize-width"),
        (["verify", "--repeat", "0"], {}, "1 or more"),
        (["verify", "--timeout", "nan"], {}, "seconds"),
        (["verify", "--model", "m"], {}, "--model needs --serve"),
        pytest.param(
            ["verify", "--serve", "--model", "m", "--lane", "cpu"],
            {},
            "b200 or mi355x",
            marks=pytest.mark.needs_vllm,
        ),
        (["verify", "--junit", "/no/such/folder/r.xml"], {}, "cannot write"),
        (["verify"], {STRICT: "maybe"}, "valid: 1"),
        (["status"], {STRICT: "maybe"}, "valid: 1"),
        (["status", "--url", "localhost"], {}, "http://"),
        (["revert-check", "typo"], {}, "valid: finalize-width"),
        (["revert-check", "--dockerfile", "/no/such/file"], {}, "cannot read"),
        (["revert-check", "lora-slice", "--repeat", "3"], {}, "are for aiter-intermediate-pad"),
    ],
)
def test_bad_input_exits_2_and_names_its_cause(moepad, args, env, cause):
    done = moepad(*args, **env)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


def test_text_stays_text():
    hostile = "a\x9b2Jb\u202ec\uffffd\ud800e\x1b]0;title\x07f"
    log = Outcome("error", hostile, log=hostile)
    cases = [
        CaseResult(hostile, hostile, FAILED, hostile, log, log),
        CaseResult("skipped", "fix", "not run", hostile),
        CaseResult("fine", "fix", "mended", "", log, log, evidence=hostile),
    ]
    found = LaneReport("cpu", hostile, 0, {"vllm": hostile}, cases)
    assert (
        ElementTree.fromstring(report_formats.junit(found).encode()).find(".//failure").text
        == "abcdef"
    )
    assert report_formats.markdown([found]).replace("\n", "").isprintable()


def test_text_stays_text_in_markdown():
    text = report_formats.markdown_text("~~gone~~ $x$ &amp;")
    assert text == r"\~\~gone\~\~ \$x\$ \&amp;"
