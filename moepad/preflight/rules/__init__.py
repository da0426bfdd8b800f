"""What each vLLM release does with a layer: its backend, sizes and pads."""
