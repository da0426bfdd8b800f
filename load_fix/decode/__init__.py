"""The decode kernel: the experts of a small batch in two or four Triton launches."""
