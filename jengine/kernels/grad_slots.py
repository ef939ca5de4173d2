"""Let a kernel add a weight's gradient straight to the accumulator, which XLA can do only for its own products.

The accumulator enters a backward pass as the cotangent of the weight's grad slot. So a kernel that passes the slot
through its forward pass is handed the accumulator in its backward pass, and returns it with its own gradient added.
"""

import jax
from jax.extend.core import get_opaque_trace_state


class GradSlots:
    """Those of one call of a layer. `slots` has the last value of each, under the name of its weight."""

    def __init__(self, weights: dict[str, jax.Array], slots: dict[str, jax.Array]) -> None:
        self._weights = weights
        self.slots = dict(slots)
        self._trace = get_opaque_trace_state()

    def name_of(self, weight: jax.Array) -> str | None:
        """None for a weight that the layer has changed, and within a loop of the layer's, which no slot can leave."""
        if get_opaque_trace_state() != self._trace:
            return None
        return next((name for name in self.slots if self._weights[name] is weight), None)
