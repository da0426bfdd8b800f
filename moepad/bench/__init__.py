"""What the fixes cost: `python -m moepad.bench`."""
