"""What `load_model` does to an architecture: each takes one and gives another."""
