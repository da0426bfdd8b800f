"""What `moepad check` knows. It imports neither vLLM nor torch. See docs/check.md."""

from moepad.preflight.api import check
from moepad.preflight.findings.assess import Verdict
from moepad.preflight.findings.finding import Finding
from moepad.preflight.findings.report import Report

__all__ = ["Finding", "Report", "Verdict", "check"]
