"""What commit f48df0a released keeps working.

`released/` holds what that commit showed and wrote. Never edit it: when a test here fails, mend the code. `record.py`
says how it was made. `tests/test_examples.py` runs the examples in it.
"""

from pathlib import Path

RELEASED = Path(__file__).parent / "released"
