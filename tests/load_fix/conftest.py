import os
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import pytest

from moepad.harness import compat
from moepad.harness.engine import free_port
from moepad.harness.lanes import CPU, find_lane
from moepad.harness.process.groups import Group
from moepad.harness.process.host import Host
from moepad.preflight.inputs.command import read_command
from moepad.prove.run import prove_on
from moepad.prove.whole.request import make_whole_request
from moepad.prove.whole.run import WholeProof
from moepad.shared.settings import GUARD

PROGRAMS = Path(__file__).parent.parent / "programs"
NEW = 6
"""The tokens that an engine generates for each prompt."""
_COMPILED = {"compilation_config": {"cudagraph_capture_sizes": [1, 2, 4, 32]}}
"""As by default: under Inductor, and in piecewise and full CUDA graphs."""
_ENGINE = {"MASTER_ADDR": "127.0.0.1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", GUARD: "rules"}
_ON_THE_CPU = {
    "MOEPAD_STAND_IN_VENDOR": "nvidia",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",
    "VLLM_USE_FUSED_MOE_GROUPED_TOPK": "0",
    **({"VLLM_USE_V2_MODEL_RUNNER": "0"} if compat.has_v1_runner() else {}),
    "TORCHDYNAMO_DISABLE": "1",
}
_INTERPRETED = {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_USE_V2_MODEL_RUNNER": "1",
}


@dataclass
class Drafted:
    tokens: list
    logprobs: list
    """The draft's own, for each of its steps."""
    acceptance: float
    acted: set

    def distance_from(self, other, steps=None):
        """The worst over the draft's steps, or over so many of the first."""
        pairs = zip(self.logprobs[:steps], other.logprobs[:steps], strict=True)
        return max(abs(a - b).max() for a, b in pairs)


@dataclass
class Served:
    logprobs: list
    is_right: bool
    """Whether they match Transformers in float32."""
    effects: dict
    guard: dict

    def distance_from(self, other):
        """The mean over the prompts, which are the same for all."""
        rows = zip(self.logprobs, other.logprobs, strict=True)
        return mean(abs(a - b) for x, y in rows for a, b in zip(x[:-NEW], y[:-NEW], strict=True))


class Engines:
    """Whole engines on small generated checkpoints: real kernels on a GPU, or else stand-ins."""

    def __init__(self, host):
        self.host, self.real = host, host.lane.real

    def _run(self, function, *args, ranks=1, env=None, module="rank_engine"):
        results = self.host.run(Group(f"{module}:{function}", args, ranks, env or {}, 500))
        if failed := next((each for each in results if each.error), None):
            raise RuntimeError(f"{failed.error}\n{failed.log[-5000:]}")
        return sorted(results, key=lambda each: each.rank)

    def checkpoint(self, name, quant="", **changes):
        folder = self.host.folder / "-".join([name, quant, *map(str, changes.values())])
        if not folder.exists():
            self._run("write", name, folder, quant, changes)
        return folder

    def _derive(self, program, source, target, *args):
        """Has `module:function` write a checkpoint to `target` from the one in `source`."""
        module, function = program.split(":")
        self._run(function, source, target, *args, module=module)
        return target

    def negated(self, folder, target):
        return self._derive("small_variants:negate", folder / "model", target)

    def with_shared_expert(self, folder, target):
        return self._derive("small_variants:add_shared_expert", folder / "model", target)

    def see(self, folder, ranks, env=None):
        """The logprobs of a text after each of two images, and the fixes that acted."""
        arguments = (folder, ranks, free_port())
        return self._run("see", *arguments, ranks=ranks, env=env, module="rank_images")[0].value

    def with_images(self, folder, target):
        return self._derive("rank_images:add_processor", folder / "model", target)

    def with_adapter(self, folder, target, adapted):
        return self._derive("small_adapters:write", folder, target, adapted)

    def with_tokenizer(self, folder, target):
        return self._derive("rank_features:add_tokenizer", folder / "model", target)

    def in_mistrals_format(self, folder, target):
        return self._derive("small_variants:in_mistrals_format", folder / "model", target)

    def with_mtp(self, folder, target):
        return self._derive("small_drafts:add_mtp", folder / "model", target)

    def eagle(self, folder, target, method):
        return self._derive("small_drafts:write_eagle", folder / "model", target, method)

    def blockwise(self, folder, target, method):
        return self._derive("small_drafts:write_blockwise", folder / "model", target, method)

    def draft(self, model, ranks, speculative, reload=False, **settings):
        settings["speculative_config"] = {"num_speculative_tokens": 2} | speculative
        arguments = (model, ranks, free_port(), settings, reload)
        results = self._run("draft", *arguments, ranks=ranks, module="rank_drafts")
        return Drafted(*results[0].value)

    def classes_of_drafts(self):
        return self._run("classes", module="rank_drafts")[0].value

    def use(self, function, model, ranks, **settings):
        """What a function of rank_features.py gives on the first rank."""
        arguments = (model, ranks, free_port(), settings)
        return self._run(function, *arguments, ranks=ranks, module="rank_features")[0].value

    def nixl_hashes(self, model, *sizes, env=None):
        return self._run("nixl_hashes", model, sizes, env=env, module="rank_features")[0].value

    def guarded(self, function, folder, *args, ranks=1):
        """What a function of rank_guarded_engine.py gives on the first rank."""
        arguments = (folder / "model", free_port(), *args)
        return self._run(function, *arguments, ranks=ranks, module="rank_guarded_engine")[0].value

    def with_kv_scales(self, folder, target):
        return self._derive("small_variants:add_kv_scales", folder / "model", target)

    def prove(self, model, flags="-tp 3", env=None, planted=""):
        """`moepad prove`'s measurement of the whole model in a folder. `planted` names functions
        of rank_planted.py."""
        flags += " --trust-remote-code" if any(model.glob("*.py")) else ""
        request = make_whole_request(read_command(model, flags, {}))
        env, engine = {"PLANTED": planted, **(env or {})}, "rank_planted:prove"
        found = WholeProof(self.host, request, 500, env=env, engine=engine).measure()
        print(f"{model.parent.name} {flags}: {found.kind} in {found.seconds} s: {found.detail}")
        return found

    def passed(self, model, flags="-tp 3"):
        """The skip is for the sweep. On the pinned vLLM, --strict-skips makes it a failure."""
        found = self.prove(model, flags)
        if "does not run at TP1" in found.detail or "not recognize this arch" in found.detail:
            print(found.log)
            pytest.skip(found.detail.splitlines()[0])
        assert found.kind == "ok", f"{found.detail}\n{found.log}"
        return found

    def prove_all(self, arguments, env):
        """What `moepad prove` does with those. The command itself never runs on stand-ins."""
        command = read_command(None, arguments, {})
        request = make_whole_request(command)
        if not self.real:
            request.settings["worker_cls"] = "cpu_kernels.Worker"
        env, engine = {"PLANTED": "", **env}, "rank_planted:prove"
        whole = WholeProof(self.host, request, 500, env=env, engine=engine)
        return prove_on(whole, command, worker="rank_prove:work")

    def stages_beside_one_rank(self, folder, tp, env):
        """How far the decoded logprobs of two pipeline stages are from those of one rank, and the
        fixes that acted. For models that Transformers cannot run."""

        def answers(ranks, env=None, **settings):
            arguments = (folder / "model", ranks, free_port(), settings, None)
            return self._run("serve", *arguments, ranks=ranks, env=env)[0].value

        staged, effects, _ = answers(2 * tp, env, pipeline_parallel_size=2)
        pairs = zip(answers(1)[0], staged, strict=True)
        # The first token of each: in BF16 the two may go on with other tokens.
        distance = max(abs(x[-NEW] - y[-NEW]) for (_, x), (_, y) in pairs)
        print(f"{folder.name} at TP{tp} x PP2 {env}: worst {distance:.4f}")
        return distance, effects

    def serve(self, folder, ranks, model=None, then=None, env=None, **settings):
        """`ranks` counts the processes: TP times any sizes of DP and PP."""
        arguments = (model or folder / "model", ranks, free_port(), settings, then)
        results = self._run("serve", *arguments, ranks=ranks, env=env)
        group, guard = ranks // settings.get("data_parallel_size", 1), results[0].value[2]
        answers = [answer for each in results[::group] for answer in each.value[0]]
        [expected] = self._run("reference", folder, [tokens for tokens, _ in answers])
        got = [row for _, row in answers]
        rows = ((row, all_[-len(row) :]) for row, all_ in zip(got, expected.value, strict=True))
        errors = [abs(a - b) for pair in rows for a, b in zip(*pair, strict=True)]
        effects = [each.value[1] for each in results]
        assert all(each.keys() == effects[0].keys() for each in effects), effects
        figures = f"worst {max(errors):.4f}, mean {mean(errors):.4f}"
        print(f"{folder.name} on {ranks} {settings} {env}: {figures}")
        fp8 = "fp8" in f"{folder.name}{settings}"
        worst, typical = (0.8, 0.15) if fp8 else (0.3, 0.04) if self.real else (0.02, 0.005)
        return Served(got, max(errors) < worst and mean(errors) < typical, effects[0], guard)


def _host(lane, on_the_cpu, preload):
    path = os.pathsep.join(filter(None, [str(PROGRAMS), os.environ.get("PYTHONPATH")]))
    env = _ENGINE | {"PYTHONPATH": path}
    return Host(lane, env) if lane.real else Host(CPU, env | on_the_cpu, f"rank_engine:{preload}")


@pytest.fixture(scope="session")
def engines(request):
    with _host(find_lane(request.config.getoption("--lane")), _ON_THE_CPU, "preload_cpu") as host:
        yield Engines(host)


@pytest.fixture(scope="session")
def triton_engines(request):
    """Engines that can run vLLM's Triton kernels: without a GPU, in Triton's interpreter."""
    lane = find_lane(request.config.getoption("--lane"))
    with _host(lane, _ON_THE_CPU | _INTERPRETED, "preload_interpreted") as host:
        yield Engines(host)


@pytest.fixture
def compiled(engines):
    """The settings of such an engine."""
    if not engines.real:
        pytest.skip("needs real kernels")
    return _COMPILED


@pytest.fixture(params=["eager", pytest.param("compiled", marks=pytest.mark.gpu)])
def either_mode(request):
    eager = request.param == "eager"
    return {"enforce_eager": True} if eager else request.getfixturevalue("compiled")
