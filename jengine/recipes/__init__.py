"""The training loop and the benchmark."""
