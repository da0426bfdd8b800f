"""Fixes for AMD backends."""
