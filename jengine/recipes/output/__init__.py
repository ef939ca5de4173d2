"""A run's `output_dir`, and what resuming from it needs."""
