"""Fixes for NVIDIA backends."""
