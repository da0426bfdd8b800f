"""Fixes to weight loading."""
