"""Holds the rules of `moepad check` to what the installed vLLM builds."""
