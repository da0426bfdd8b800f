"""Starts groups of ranks as processes, under deadlines, and leaves none behind."""
