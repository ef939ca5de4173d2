"""Datums to a Batch and back."""
