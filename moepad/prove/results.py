"""What `prove` found. These records are its JSON."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from moepad.harness.results import FAILED, SCHEMA, CaseResult, LaneReport, Outcome
from moepad.shared.errors import Exit, worst

LIMITS = {16: 0.03, 8: 0.15, 4: 0.35}
"""On the relative error, by the bits that a kernel keeps of its activations."""
WHOLE = "the whole model"
"""The name of its measurement, beside the layers'."""
UNKNOWN = "unknown"
"""The `kind` of a measurement that could not be made. It says nothing against vLLM."""


@dataclass
class Measurement(Outcome):
    """One layer on one side."""

    format: str = ""
    reference: str = ""
    limit: float | None = None
    seconds: float = 0.0

    @property
    def refused(self) -> bool:
        """Whether the plugin refused it, before any weight was read."""
        return self.stage == "build" and self.detail.startswith("RefusedError")

    @property
    def exit_code(self) -> Exit:
        return {"ok": Exit.FINE, UNKNOWN: Exit.UNDETERMINED}.get(self.kind, Exit.PROBLEM)


@dataclass(frozen=True)
class Contents:
    """The layers that a model has, by name, and why some or all could not be found."""

    names: tuple[str, ...] = ()
    problem: str = ""


@dataclass
class Side:
    """A model on stock vLLM, or with the plugin."""

    contents: Contents | None = None
    layers: list[Measurement] = field(default_factory=list)

    @property
    def done(self) -> bool:
        return self.contents is not None and len(self.layers) == len(self.contents.names)

    def add(self, name: str, measurement: Measurement) -> None:
        contents = self.contents or Contents()
        self.contents = replace(contents, names=(*contents.names, name))
        self.layers.append(measurement)

    def by_name(self) -> dict[str, Measurement]:
        return dict(zip(self.contents.names, self.layers, strict=True)) if self.contents else {}


@dataclass
class Proof:
    source: str
    layout: str
    device: str
    versions: dict[str, str | None]
    stock: Side
    plugin: Side
    notes: list[str]
    admitted: bool = False
    """Whether it has recorded a pass, under which the plugin now pads an unlisted model."""

    @property
    def problem(self) -> str:
        return self.plugin.contents.problem if self.plugin.contents else "nothing was measured"

    @property
    def exit_code(self) -> Exit:
        codes = [layer.exit_code for layer in self.plugin.layers]
        return worst([*codes, Exit.UNDETERMINED if self.problem else Exit.FINE])

    def as_report(self) -> LaneReport:
        """The proof in the shape of `verify`'s report, with a case for each layer."""
        cases, stocks = [], self.stock.by_name()
        for name, fixed in self.plugin.by_name().items():
            stock = stocks.get(name)
            if fixed.kind != "ok":
                verdict, reason = "not run" if fixed.kind == UNKNOWN else FAILED, fixed.detail
            elif fixed.effects and stock and stock.exit_code == Exit.PROBLEM:
                verdict, reason = "mended", ""
            else:
                verdict, reason = "not reproduced" if fixed.effects else "unchanged", ""
            fixes, evidence = (
                ",".join(fixed.effects) or "none",
                "" if fixed.kind == UNKNOWN else "real",
            )
            cases.append(
                CaseResult(
                    name,
                    fixes,
                    verdict,
                    reason,
                    stock,
                    fixed,
                    ["eager", "graph"],
                    [],
                    fixed.seconds,
                    evidence,
                )
            )
        if self.problem:
            cases.append(CaseResult("the model", "none", "not run", self.problem))
        complete = all(case.ran for case in cases)  # or what was measured would pass for all
        return LaneReport("native", self.device, 1, self.versions, cases, complete)

    def as_json(self) -> dict[str, Any]:
        own: dict[str, Any] = {"source": self.source, "layout": self.layout, "notes": self.notes}
        own |= {"admitted": self.admitted}
        verdict = {"ok": self.exit_code == Exit.FINE, "problem": self.problem or None}
        return {"schema": SCHEMA, **verdict, **own, "stand_ins": [], **asdict(self.as_report())}
