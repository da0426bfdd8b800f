"""`VLLM_MOEPAD_DRY_RUN=1`: vLLM's own launcher builds the model without data, and then exits."""
