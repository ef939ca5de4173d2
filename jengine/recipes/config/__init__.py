"""A run's settings: `schema.py` lists them, and `load.py` reads and checks them."""
