"""Reads what the operator gives: flags, files, a model's config and a GPU's name."""
