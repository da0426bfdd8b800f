"""Writes the pages of the manual that come from records and measurements."""
