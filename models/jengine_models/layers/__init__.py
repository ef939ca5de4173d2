"""Layers that families share. Attribute names follow Hugging Face's tensor names."""
