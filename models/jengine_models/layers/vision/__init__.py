"""The parts of a vision-language model."""
