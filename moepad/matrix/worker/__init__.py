"""What runs inside one rank: vLLM's own layer, built, loaded and called."""
