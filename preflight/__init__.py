"""What `moepad check` knows. It imports neither vLLM nor torch. See docs/check.md."""

from moepad.preflight.api import check
from moepad.preflight.assess import Verdict
from moepad.preflight.findings import Finding
from moepad.preflight.report import Report

__all__ = ["Finding", "Report", "Verdict", "check"]
