"""What the families share in checking a Datum's images."""

import jax.numpy as jnp
import numpy as np

from jengine.batching.samples import refuse
from jengine.errors import DatumError


def check_pixels(pixels: np.ndarray, fits: bool, expected: str) -> None:
    if not fits or not jnp.issubdtype(pixels.dtype, jnp.floating):
        raise DatumError(
            f"pixel_values: expected floats of shape {expected}, as the model's processor gives without the batch "
            f"axis, got {pixels.dtype} of shape {pixels.shape}"
        )
    if not np.isfinite(pixels).all():
        refuse("pixel_values", pixels, ~np.isfinite(pixels), "a finite number")


def find_places(ids: np.ndarray, image_token: int, counts: np.ndarray) -> np.ndarray:
    """Where the placeholders lie, given how many tokens each image or tile becomes."""
    places = np.flatnonzero(ids == image_token)
    if len(places) != counts.sum():
        raise DatumError(
            f"input_ids: expected {counts.sum()} image placeholders (id {image_token}) for the {len(counts)} image(s) "
            f"or tile(s) in pixel_values, got {len(places)}"
        )
    ends = np.cumsum(counts)
    interrupted = places[ends - 1] - places[ends - counts] >= counts
    if interrupted.any():
        number = interrupted.argmax()
        raise DatumError(
            f"input_ids at position {places[ends[number] - counts[number]]}: expected {counts[number]} image "
            f"placeholders in a row for image or tile {number}; are the images in the order of their placeholders?"
        )
    return places


def by_squares(rows: int, columns: int, side: int) -> np.ndarray:
    """[patches, 2]: each patch's row and column, in the order that keeps the square of each token together."""
    grid = np.indices((rows, columns), np.int32).reshape(2, rows // side, side, columns // side, side)
    return grid.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
