"""Applies the plan of `shared/expert_shares.py`: to the layer, its loaders and its adapters."""
