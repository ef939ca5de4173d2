"""The jengine command."""
