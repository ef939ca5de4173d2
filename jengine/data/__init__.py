"""From data files to Datums. Start with `dataset.py`."""
