import fnmatch
import functools
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

from moepad.cli.main import main
from moepad.harness.lanes import CPU, LANES, find_lane
from moepad.harness.process.groups import Group
from moepad.harness.process.host import STOCK, Host
from moepad.matrix import runner, verdict
from moepad.matrix.cases import BY_ID, select
from moepad.matrix.job import Job
from moepad.shared.errors import Exit, UndeterminedError
from moepad.shared.settings import VARIABLES

TESTS = Path(__file__).parent
sys.path.append(str(TESTS.parent))  # for `tools`, which is not installed
sys.path.append(str(TESTS / "programs"))
_SHARE_RESULTS = (
    "test_matrix.py",
    "test_revert.py",
    "audit/test_aiter_intermediate_pad.py",
    "test_public_surface.py",
)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--lane", choices=LANES, help="for the matrix's cases (default: detect)")
    parser.addoption("--repeat", type=int, help="runs of each NaN case")
    parser.addoption(
        "--strict-skips", action="store_true", help="fail on a skip that expected_skips.txt lacks"
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_unexpected_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_unexpected_skip((yield), collector.config)


def _fail_unexpected_skip(report, config):
    if report.skipped and config.getoption("--strict-skips"):
        expected = (TESTS / "expected_skips.txt").read_text().splitlines()
        if not any(fnmatch.fnmatch(report.nodeid, pattern) for pattern in expected):
            report.outcome, report.longrepr = "failed", f"unexpected skip: {report.longrepr[-1]}"
    return report


def pytest_sessionstart(session):
    if name := session.config.getoption("--lane"):
        try:
            find_lane(name)
        except UndeterminedError as error:
            pytest.exit(str(error), Exit.UNDETERMINED)


def pytest_sessionfinish(session):
    """A run of the matrix in which every case was skipped is not a pass."""
    ran = getattr(session.config, "cases_ran", None)
    if ran is not None and not any(ran) and session.exitstatus == 0:
        session.exitstatus = Exit.UNDETERMINED


def pytest_configure(config):
    for name in (*VARIABLES, "VLLM_PLUGINS"):
        if name in os.environ:
            config.issue_config_time_warning(UserWarning(f"{name} applies to the tests too"), 2)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A file stays in one process, and so do all those that use the matrix's results."""
    from xdist.scheduler import LoadFileScheduling

    class Scheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            file = super()._split_scope(nodeid)
            return "results" if file.endswith(_SHARE_RESULTS) else file

    return Scheduling(config, log)


def _host(lane, *folders, **env):
    """Its ranks can import tests/programs, `tools`, and whatever is in `folders`."""
    given = filter(None, [os.environ.get("PYTHONPATH")])
    path = [*folders, TESTS / "programs", *given, TESTS.parent]
    return Host(lane, {"PYTHONPATH": os.pathsep.join(map(str, path)), **env})


@pytest.fixture(scope="session")
def make_host():
    return _host


@pytest.fixture(scope="session")
def edited_vllm(tmp_path_factory):
    """A folder with the installed vLLM, through links, after each (glob, old, new) edit."""

    def edit(*edits):
        folder = tmp_path_factory.mktemp("edited")
        shutil.copytree(
            Path(find_spec("vllm").origin).parent,
            folder / "vllm",
            copy_function=lambda source, link: Path(link).symlink_to(source),
        )
        for pattern, old, new in edits:
            files = [file for file in folder.glob(f"vllm/{pattern}") if old in file.read_text()]
            assert files, old
            for file in files:
                text = file.read_text().replace(old, new)
                for link in (file, *file.parent.glob(f"__pycache__/{file.stem}.*")):
                    link.unlink()
                file.write_text(text)
        return folder

    return edit


@pytest.fixture(scope="session")
def cpu_host():
    with _host(CPU) as host:
        yield host


@pytest.fixture(scope="session")
def lane_host(request):
    lane = find_lane(request.config.getoption("--lane"))
    if lane == CPU:
        yield request.getfixturevalue("cpu_host")
    else:
        with _host(lane) as host:
            yield host


@pytest.fixture(scope="session")
def in_ranks(cpu_host):
    """Runs `module:function` of tests/programs in each rank of a case. Results are by rank."""

    def run(function, case, *args, env=None, host=cpu_host, may_fail=False):
        job = runner.make_job(BY_ID.get(case) if isinstance(case, str) else case, host.lane)
        variables = runner.job_group(job, env or {}).env
        results = host.run(Group(function, (job, *args), job.processes, variables))
        if not may_fail:
            assert not any(result.error for result in results), results[0].log
        return sorted(results, key=lambda result: result.rank)

    return run


@pytest.fixture(scope="session")
def in_turn(cpu_host):
    """Runs `module:function` in one process, which plays every rank of the case."""

    def run(function, case, *args, env=None, may_fail=False):
        job = Job(case, CPU, in_turn=True)
        [result] = cpu_host.run(
            Group(function, (job, *args), 1, runner.job_group(job, env or {}).env)
        )
        assert may_fail or not result.error, result.log
        return result.error if may_fail else result.value

    return run


@pytest.fixture(scope="session")
def stock_fails(cpu_host):
    """Whether the installed vLLM, without the plugin, shows a case's fault."""

    @functools.cache
    def fails(case_id):
        job = runner.make_job(BY_ID[case_id], CPU)
        ranks = cpu_host.run(runner.job_group(job, STOCK))
        if any(seen.unsupported for seen in runner.observations(ranks)):
            return False
        stock = runner.outcome(job, ranks, runner.reference(cpu_host, job).value)
        shown = verdict.shows_fault(job.case, stock)
        assert shown or stock.kind == "ok", f"{case_id} fails in another way: {stock.detail}"
        return shown

    return fails


@pytest.fixture(autouse=True)
def _needs_its_fault(request):
    for mark in request.node.iter_markers("fault"):
        for case_id in mark.args:
            if not request.getfixturevalue("stock_fails")(case_id):
                pytest.skip(f"this vLLM does not fail {case_id}")


@pytest.fixture(scope="session")
def needed_fixes(stock_fails):
    return {case.fix for case in select() if case.probe and stock_fails(case.id)}


@pytest.fixture(scope="session")
def moepad():
    def run(*args, **env):
        command = [sys.executable, "-m", "moepad", *map(str, args)]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def run_cases():
    """`runner.run_cases`, but a case that has run on a host is not run again."""
    known, run = {}, runner.run_cases

    def once(host, cases, repeat=None):
        new = [case for case in cases if (host, case.id, repeat) not in known]
        known.update({(host, result.id, repeat): result for result in run(host, new, repeat)})
        return [known[host, case.id, repeat] for case in cases]

    return once


@pytest.fixture
def audit(cpu_host, run_cases, monkeypatch, capsys):
    """`status` or `revert-check` in this process, on the vLLM that is already loaded."""
    monkeypatch.setattr(runner, "run_cases", run_cases)
    for module in ("status", "revert"):
        monkeypatch.setattr(f"moepad.audit.{module}.Host", lambda *_: nullcontext(cpu_host))

    def run(*args):
        code = main(list(map(str, args)))
        return subprocess.CompletedProcess(args, code, *capsys.readouterr())

    return run
