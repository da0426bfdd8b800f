"""Proves a seeded grid of layouts on real kernels."""
