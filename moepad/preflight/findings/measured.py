"""What won in the benchmark. `make bench` writes this file."""

# fmt: off
# ruff: noqa: E501

from moepad.preflight.findings.win import Win

CARD = "H200"
WINS = (
    Win("block FP8", "MARLIN", "plain", "ep", "MARLIN", "1.1 to 2.4", "256 and 4096", "1 to 2"),
    Win("block FP8", "TRITON", "fast", "ep", "DEEPGEMM", "1.3 to 3.0", "1024 to 4096", "1 to 16 and 64"),
    Win("block FP8", "TRITON", "plain", "ep", "DEEPGEMM", "1.3 to 2.5", "256 to 4096", "1 to 16"),
    Win("block FP8", "TRITON", "plain", "ep", "FLASHINFER_CUTLASS", "1.1 to 1.9", "16 and 64 to 4096", "1 to 2"),
    Win("block FP8", "TRITON", "plain", "ep", "TRITON", "1.1 to 1.4", "32 to 4096", "1 to 2"),
    Win("block FP8", "TRITON", "plain", "tiles", "TRITON", "1.1", "2", ""),
    Win("block FP8", "TRITON", "slow", "columns", "TRITON", "1.9 to 3.3", "1 to 4096", ""),
    Win("block FP8", "TRITON", "slow", "ep", "DEEPGEMM", "1.5 to 6.7", "256 to 4096", ""),
    Win("block FP8", "TRITON", "slow", "ep", "FLASHINFER_CUTLASS", "1.5 to 4.1", "256 to 4096", ""),
    Win("block FP8", "TRITON", "slow", "ep", "TRITON", "1.6 to 3.8", "256 to 4096", ""),
    Win("block FP8", "TRITON", "slow", "tiles", "TRITON", "1.1 to 2.4", "4 and 256 to 4096", ""),
    Win("int4", "HUMMING", "plain", "ep", "HUMMING", "1.2 to 1.8", "4096", "1 to 4"),
    Win("int4", "MARLIN", "fast", "ep", "MARLIN", "1.1 to 1.9", "256 and 4096", "1 to 2"),
    Win("int4", "MARLIN", "plain", "ep", "MARLIN", "1.1 to 1.7", "16 to 4096", "1 to 4"),
    Win("int4", "TRITON", "slow", "columns", "MARLIN", "1.4 to 8.4", "1 to 1024", ""),
    Win("int4", "TRITON", "slow", "ep", "MARLIN", "1.6 to 8.0", "1 to 4096", ""),
)
