"""Runs the cpu lane on each vLLM release."""
