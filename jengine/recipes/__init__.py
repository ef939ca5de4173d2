"""`jengine train`. Start at `train.py`, which sets a run up, and then `loop.py`."""
