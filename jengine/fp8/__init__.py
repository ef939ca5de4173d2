"""FP8 linears in a model's layers, and the scaling state that they need."""
