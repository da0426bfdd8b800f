"""Fixes for vLLM's MoE padding faults, and the means to prove them."""
