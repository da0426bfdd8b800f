"""What `moepad check` knows."""
