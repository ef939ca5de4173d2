"""One of two processes of a run in which the second alone fails, in another way at each start."""

import json
import sys
from pathlib import Path
from unittest import mock

import jengine
from jengine.io.manifest import saved_steps
from jengine.recipes.objectives import Supervised


def main(settings, address, own):
    jengine.initialize_distributed(address, 2, own)
    folder, outcomes = Path(settings["output_dir"]), []

    def attempt(*hooks):
        try:
            jengine.train(settings, hooks)
        except Exception as error:
            outcomes.append([f"{type(error).__name__}: {error}", max(saved_steps(folder / "checkpoints"))])

    def before_the_engine(info, engine, state):
        if info.step == 1:
            if own == 1:
                raise ValueError("in a hook")
            engine.forward(state, [jengine.Datum.from_tokens([1, 2, 3])])  # It waits for the other's Datums.

    attempt(before_the_engine)
    with mock.patch.object(Supervised, "prepare", failing_at(4 if own == 1 else None, Supervised.prepare)):
        attempt()  # Steps 2, 3 and 4 are prepared, and then the evaluation after step 3.
    attempt()
    (folder.parent / f"{own}.json").write_text(json.dumps(outcomes))


def failing_at(number, function):
    calls = []

    def failing(*arguments):
        calls.append(None)
        if len(calls) == number:
            raise MemoryError("in an evaluation")
        return function(*arguments)

    return failing


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
