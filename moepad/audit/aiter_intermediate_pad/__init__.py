"""The revert checklist of the one fix whose fault lies outside vLLM."""
