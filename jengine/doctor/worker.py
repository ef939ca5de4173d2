"""The process of one case: `python -m jengine.doctor.worker NAME RESULT_FILE SECONDS`."""

import faulthandler
import importlib
import json
import logging
import signal
import sys
import traceback
from pathlib import Path

from jengine.doctor.cases import CASES, Figures
from jengine.doctor.run import MACHINE


def check(name: str) -> Figures:
    if name == MACHINE:
        return importlib.import_module("jengine.doctor.machine").describe()
    case = CASES[name]
    if case.needs != "devices":
        # A process takes memory on every card that it can see.
        importlib.import_module("jax").config.update("jax_cuda_visible_devices", "0")
    return importlib.import_module(f"jengine.doctor.{case.module}").check(name)


def main(name: str, result_file: str, seconds: float) -> None:
    # The output then shows where a crash or a hang was.
    faulthandler.enable()
    faulthandler.dump_traceback_later(0.95 * seconds)
    signal.alarm(int(seconds) + 10)  # In case the doctor itself is killed.
    logging.basicConfig(format="%(levelname)s: %(message)s")
    try:
        report: Figures = {"figures": check(name)}
    except Exception as error:
        traceback.print_exc()
        text = str(error).strip().partition("\n")[0]
        report = {"problem": text if isinstance(error, AssertionError) and text else f"{type(error).__name__}: {text}"}
    Path(result_file).write_text(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]))
