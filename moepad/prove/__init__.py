"""`moepad prove`: measures the operator's own model, in their layout, on this GPU."""
