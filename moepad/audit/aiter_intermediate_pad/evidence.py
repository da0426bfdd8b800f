"""Gathers what this fix's two questions need, beside the cases' results."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from moepad.audit.aiter_intermediate_pad import pin, probe, questions, trials
from moepad.audit.checklist import Checklist
from moepad.harness.lanes import find_lane
from moepad.harness.process.host import Host
from moepad.shared.errors import UndeterminedError


class AiterEvidence:
    """Reads the operator's files at once, so that a bad one stops the command before any work."""

    case_ids = questions.CASE_IDS

    def __init__(self, dockerfile: Path | None, baseline: Path | None, repeat: int | None) -> None:
        self._pin = pin.read_pin(dockerfile) if dockerfile else None
        self._known_bad = probe.read_baseline(baseline) if baseline else None
        self._repeat = repeat

    def _probe(self, cpu_host: Host) -> probe.Probe:
        try:
            lane = find_lane("mi355x")
        except UndeterminedError:
            return probe.run_probe(cpu_host, self._repeat or 2)
        enough = trials.runs_needed(trials.failure_rate(self._known_bad))
        with Host(lane) as host:
            return probe.run_probe(host, self._repeat or max(enough, 30))

    def weigh(self, cpu_host: Host, results: questions.Results) -> tuple[Checklist, dict[str, Any]]:
        """The checklist, and the probe as JSON, which a later run takes as its --baseline."""
        found = self._probe(cpu_host)
        return questions.checklist(results, found, self._known_bad, self._pin), asdict(found)
