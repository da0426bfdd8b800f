"""Seeded weights, the checkpoints that hold them, and the plain reference. No vLLM."""
