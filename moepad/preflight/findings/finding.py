"""Everything that is wrong with a layer on stock vLLM, and what the plugin does about it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from moepad.preflight.findings.faults import FAULTS, Severity
from moepad.preflight.findings.hazards import HAZARDS
from moepad.preflight.findings.limits import LIMITS, VLLM
from moepad.preflight.rules.sizes import StockLayer
from moepad.shared.registry import FIX_IDS, load_fix, plugin_name
from moepad.shared.settings import DISABLE, Settings

SEVERITIES = ("error", "warning", "note")
RELOADS = ("reload-padding", "gpt-oss-reload", "lora-reload")
"""The fixes whose warnings hold only for a server that reloads its weights."""
NO_FIX = "the plugin has no fix for this"


class Finding(NamedTuple):
    id: str
    severity: Severity
    detail: str
    """This deployment's numbers."""
    symptom: str
    upstream: str
    handled: bool = False
    plugin: str = NO_FIX
    """What the plugin does, in words."""

    @property
    def needs_a_fix(self) -> bool:
        """Whether stock vLLM may be wrong from the start, in a way that one of the fixes is for."""
        return self.severity == "warning" and self.id in FIX_IDS and self.id not in RELOADS

    @property
    def is_fatal(self) -> bool:
        return not self.handled and (self.severity == "error" or self.needs_a_fix)


def why_inactive(fix_id: str, env: Mapping[str, str]) -> str | None:
    if fix_id not in FIX_IDS:
        return "this version of it no longer has the fix"
    if fix_id in Settings.from_env(env).disabled:
        return f"{DISABLE} turns the fix off"
    plugin = plugin_name(fix_id)
    if plugin not in env.get("VLLM_PLUGINS", plugin).split(","):
        return f"VLLM_PLUGINS leaves out {plugin}"
    return None


def no_backend(reason: str) -> Finding:
    oracles = f"{VLLM}/tree/main/vllm/model_executor/layers/fused_moe/oracle"
    return Finding("no-backend", "error", reason, "vLLM refuses to start", oracles)


def size_refused(reason: str) -> Finding:
    return Finding("align-shards", "error", reason, "vLLM refuses to start", f"{VLLM}/issues/17604")


def find(layer: StockLayer) -> list[Finding]:
    """The layer's findings, at most one for each id."""
    found: dict[str, Finding] = {}
    for finding in (*_with_a_fix(layer), *_beyond_limits(layer), *_hazards(layer)):
        found.setdefault(finding.id, finding)
    return list(found.values())


def _given_its_fix(finding: Finding, env: Mapping[str, str], unmended: str = "") -> Finding:
    why_not = why_inactive(finding.id, env) or unmended
    plugin = f"the plugin does not mend it: {why_not}" if why_not else "the plugin mends it"
    return finding._replace(handled=not why_not, plugin=plugin)


def record_of(fix_id: str) -> tuple[str, str]:
    """The symptom and the upstream link. A retired fix's fault is still there in old releases."""
    if fix_id not in FIX_IDS:
        return "this vLLM has a fault that later ones do not", f"{VLLM}/releases"
    fix = load_fix(fix_id)
    return fix.symptom, fix.upstream


def of_a_fix(
    fix_id: str, severity: Severity, detail: str, env: Mapping[str, str], unmended: str = ""
) -> Finding:
    """`unmended` says why the fix, though active, does not mend this case."""
    return _given_its_fix(Finding(fix_id, severity, detail, *record_of(fix_id)), env, unmended)


def _with_a_fix(layer: StockLayer) -> Iterator[Finding]:
    env = layer.d.serve.env
    settings = Settings.from_env(env)
    for fix_id, rule in FAULTS.items():
        if fault := rule(layer, settings):
            yield of_a_fix(fix_id, fault.severity, fault.detail, env, fault.unmended)


def _beyond_limits(layer: StockLayer) -> Iterator[Finding]:
    for limit in sorted(LIMITS, key=lambda each: each.severity != "error"):  # some share an id
        if detail := limit.breach(layer):
            finding = Finding(limit.id, limit.severity, detail, limit.symptom, limit.upstream)
            yield _given_its_fix(finding, layer.d.serve.env) if limit.id in FAULTS else finding


def _hazards(layer: StockLayer) -> Iterator[Finding]:
    for rule in HAZARDS:
        if hazard := rule(layer):
            yield Finding(*hazard)
