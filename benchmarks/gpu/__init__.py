"""The parts of gpu_run.py and report.py."""
