"""Hugging Face folders and checkpoints."""
