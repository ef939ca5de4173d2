"""Where a tinker:// path lies in the state folder."""

import re
from pathlib import Path
from typing import NamedTuple

from jengine.server.refusal import Refusal

DEFAULT_STATE_DIR = "runs/server"
SCHEME = "tinker://"
TRAINING, SAMPLER = "weights", "sampler_weights"
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.=+-]{0,127}")
_PATH = re.compile(rf"{SCHEME}([0-9a-f-]{{36}}:train:[0-9]{{1,19}})/({TRAINING}|{SAMPLER})/({_NAME.pattern})")


class TinkerPath(NamedTuple):
    """Each part is one plain name, so the folder lies inside the state folder."""

    run_id: str
    type: str
    name: str

    @classmethod
    def parse(cls, text: str) -> "TinkerPath":
        if not (match := _PATH.fullmatch(text)):
            raise Refusal(f"expected a path that this server gave, such as {SCHEME}RUN/weights/NAME, got {text!r:.200}")
        return cls(*match.groups())

    @classmethod
    def named(cls, run_id: str, type_: str, name: str) -> "TinkerPath":
        if not _NAME.fullmatch(name):
            raise Refusal(
                "a checkpoint's name is up to 128 of A-Z, a-z, 0-9 and _ . = + -, and begins with a letter, a digit "
                f"or _; got {name!r:.200}"
            )
        return cls(run_id, type_, name)

    def folder(self, state_dir: Path) -> Path:
        return state_dir.joinpath("checkpoints", *self)

    def __str__(self) -> str:
        return SCHEME + "/".join(self)
