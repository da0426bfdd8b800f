"""What the fixes cost: `python -m tools.bench`."""
