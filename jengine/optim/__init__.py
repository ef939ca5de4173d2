"""The Optax chain behind optim_step."""
