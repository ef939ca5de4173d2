"""A training engine for language and vision-language models. `__init__.pyi` lists its public names."""

import lazy_loader

# Each name is imported on first use, so that the command line starts at once and a Datum needs no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
