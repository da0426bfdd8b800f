"""The cases that start a whole `vllm serve`."""
