"""The released import path of what an encoder's parts take and give."""

from jengine.model import Features, Patches

Flow = Features

__all__ = ["Flow", "Patches"]
