"""What a run minimises. `method.py` chooses among the objectives."""

from jengine.recipes.objectives.base import Objective, Samples, Sums, Supervised, datums_of, held_out_loss

__all__ = ["Objective", "Samples", "Sums", "Supervised", "datums_of", "held_out_loss"]
