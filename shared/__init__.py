"""Padding arithmetic, what a fix is, and settings. Imports neither torch nor vLLM."""
