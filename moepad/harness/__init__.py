"""What `prove`, the matrix and the tools share: vLLM's config, ranks, the oracle and reports."""
