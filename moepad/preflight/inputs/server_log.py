"""What a server's log says of how it was started."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from moepad.preflight.inputs.spelling import KNOWN

_ARGUMENTS = "non-default args: "
MARKS = (
    *(_ARGUMENTS, " headless m", "LLM engine (v", " version 0.", "Resolved architecture: "),
    *(" MoE backend", " took effect", "device_name=", "gfx9"),
)
"""Every line that is read here has one of these."""
_READ = (
    *KNOWN,
    *("enforce-eager", "compilation-config", "optimization-level"),
    *("disable-custom-all-reduce", "load-format"),
)
"""The arguments that some finding depends on."""
_NUMBERED_ENUM = re.compile(r"<[\w.]+: (\d+)>")
_HEADLESS = re.compile(r"Launching .{0,80} headless m")
_VERSION = re.compile(r"(?:LLM engine \(v|server version |[█▀] +version )(\d[\w.+-]*)")
_ARCHITECTURE = re.compile(r"Resolved architecture: (\w{1,100})")
_BACKEND = re.compile(r"Using '?([A-Z][A-Z0-9_]+)'? ")
_DEVICE = re.compile(r"device_name=([\w-]+)|\b(gfx9\d\d)\b")


def _plain_value(node: ast.expr) -> Any:
    """A literal; or, of a config object, the literals among its keywords. Nothing is evaluated."""
    if isinstance(node, ast.Call):
        values = {each.arg: _plain_value(each.value) for each in node.keywords}
        return {name: value for name, value in values.items() if value is not None}
    with suppress(ValueError, TypeError):
        return ast.literal_eval(node)
    return None


def _words(printed: str) -> list[str] | None:
    """None if the line is cut short, since a flag may then be missing."""
    printed = _NUMBERED_ENUM.sub(r"\1", printed)
    try:
        table = ast.parse(re.sub(r"<[^<>]*>", "None", printed).strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    if not isinstance(table, ast.Dict):
        return None
    given = {
        str(key.value).replace("_", "-"): _plain_value(value)
        for key, value in zip(table.keys, table.values, strict=True)
        if isinstance(key, ast.Constant)
    }
    given["model"] = given.get("model") or given.get("model-tag")
    given.pop("config", None)  # Its flags are among the others.
    return [
        f"--{name}={json.dumps(value, default=str) if isinstance(value, dict) else value}"
        for name, value in given.items()
        if name in _READ and value is not None
    ]


def begins_a_start(line: str) -> bool:
    """A node without an API server does not log its arguments."""
    return _ARGUMENTS in line or bool(_HEADLESS.search(line))


@dataclass
class Start:
    """One start of one pod."""

    words: list[str] | None = None
    version: str | None = None
    gpu: str | None = None
    backends: set[str] = field(default_factory=set)
    took_effect: set[str] = field(default_factory=set)
    architecture: str | None = None
    begun: bool = False

    def again(self) -> "Start":
        """The version is logged just before the arguments."""
        return Start(version=self.version, gpu=self.gpu, begun=True)

    def read(self, line: str) -> None:
        if version := _VERSION.search(line):
            self.version = version[1]
        if _ARGUMENTS in line:
            self.words = _words(line.partition(_ARGUMENTS)[2])
        if not self.architecture and (named := _ARCHITECTURE.search(line)):  # a draft's is second
            self.architecture = named[1]
        if device := _DEVICE.search(line):
            self.gpu = device[1] or device[2]
        if " MoE backend" in line and (backend := _BACKEND.search(line)):
            self.backends.add(backend[1])
        self.took_effect.update(re.findall(r"moepad: ([a-z0-9-]{1,40}) took effect", line))

    @property
    def on_aiter(self) -> bool:
        return any(name.startswith("AITER") for name in self.backends)

    @property
    def likely_gpu(self) -> str | None:
        """Some backends run on one chip only."""
        if any("TRTLLM" in name for name in self.backends):
            return self.gpu or "b200"
        on_gfx950 = any(name.startswith("AITER_MX") for name in self.backends)
        return self.gpu or ("mi355x" if on_gfx950 else None)
