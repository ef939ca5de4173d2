"""The record of what has been measured on a kind of card. benchmarks/README.md describes its format."""

import contextlib
import datetime
import importlib.util
import json
import re
import subprocess
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jengine.installation import source_digest

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks/results"
SECTIONS = ("doctor", "workloads", "profiles", "failures")
Entry = dict[str, Any]
Record = dict[str, Any]
Stages = Iterator[Entry]  # A task's figures so far, after each of its stages.


class RecordError(Exception):
    pass


def card_name(device: str) -> str:
    """As `h100` for "NVIDIA H100 80GB HBM3". Slower forms of a card keep their own names."""
    name = re.sub(r"^nvidia | \d+gb.*", "", device.lower())
    return re.sub(r"\W+", "-", name).strip("-")


def read(path: Path) -> Record:
    """An empty record if there is no file."""
    try:
        found = json.loads(path.read_bytes()) if path.exists() else {}
        return found | {section: {name: dict(x) for name, x in found.get(section, {}).items()} for section in SECTIONS}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise RecordError(f"{path} is not a record: {error}") from None


def save(record: Record, path: Path) -> None:
    """Whole or not at all, since the run may be killed."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(record, indent=1) + "\n")
    partial.replace(path)


def merge(old: Record, new: Record) -> Record:
    """Of two entries the later one stays. A failure goes once its task has given figures again."""
    merged = old | new
    for section in SECTIONS:
        merged[section] = dict(old[section])
        for name, entry in new[section].items():
            if _rank(entry) >= _rank(old[section].get(name, entry)):
                merged[section][name] = entry
    for task, failure in list(merged["failures"].items()):
        section, _, name = task.partition(":")
        if merged[section].get(name, failure)["date"] > failure["date"]:
            del merged["failures"][task]
    return merged


def _rank(entry: Entry) -> tuple[bool, str]:
    """A machine that skips a case does not undo another machine's result."""
    return entry.get("status") != "skipped", entry["date"]


def installed_source() -> str:
    """Of the code that the measured commands import, which need not be this checkout's."""
    specs = map(importlib.util.find_spec, ("jengine", "jengine_models"))
    return source_digest(*(Path(spec.origin).parent for spec in specs if spec and spec.origin))


def commit_of(source: str) -> str | None:
    """The checkout's commit, if it holds exactly this source. A copy of the tree may have no repository."""

    def git(*words: str) -> str:
        return subprocess.run(["git", "-C", ROOT, *words], capture_output=True, text=True, check=True).stdout.strip()

    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        same = source_digest(ROOT / "jengine", ROOT / "models/jengine_models") == source
        if same and not git("status", "--porcelain", "--", "jengine", "models"):
            return git("rev-parse", "--short", "HEAD")
    return None


class Book:
    """The record of one run. Every change is written at once to `out`, and from a card also to benchmarks/results."""

    def __init__(self, machine: Mapping[str, Any], out: Path) -> None:
        file = f"{card_name(machine['device'])}.json"
        self.path = out / file
        self._paths = [self.path, RESULTS / file] if machine["platform"] == "gpu" else [self.path]
        self._source = installed_source()
        self._commit = commit_of(self._source)
        self.record = merge(read(self._paths[-1]), read(self.path))
        self.record["machine"] = {key: value for key, value in machine.items() if key != "lacks"}
        self._save()

    def is_current(self, section: str, name: str, *, unfinished: bool = False) -> bool:
        """Whether it has been measured with this source, or has failed with it."""
        failed = self.record["failures"].get(f"{section}:{name}", {}).get("source") == self._source
        entry = self.record[section].get(name, {})
        return failed or (not unfinished and entry.get("status") != "skipped" and entry.get("source") == self._source)

    def failed(self) -> list[str]:
        """What has failed with this source, in this run or an earlier one."""
        cases = {f"doctor:{name}": x for name, x in self.record["doctor"].items() if x["status"] == "failed"}
        return [task for task, entry in (cases | self.record["failures"]).items() if entry["source"] == self._source]

    def due(self, section: str, names: Iterable[str], unfinished: Collection[str] = ()) -> list[str]:
        """What has never succeeded, and then what is stale."""

        def succeeded(name: str) -> bool:
            entry = self.record[section].get(name)
            return entry is not None and entry.get("status", "passed") == "passed" and name not in unfinished

        return sorted((x for x in names if not self.is_current(section, x, unfinished=x in unfinished)), key=succeeded)

    def write(self, section: str, name: str, entry: Entry) -> None:
        if entry.get("status") == "skipped" and name in self.record[section]:
            return
        # A record is committed, so the folders of this machine are cut from its messages.
        entry = json.loads(re.sub(r"(?<![\w/])/(?:[\w.+-]+/)+", "", json.dumps(entry)))
        self.record[section][name] = entry | {"commit": self._commit, "source": self._source, "date": self._date()}
        self.record["failures"].pop(f"{section}:{name}", None)
        self._save()

    def write_failure(self, section: str, name: str, problem: str) -> None:
        """Apart from the figures, so that the last good ones stay."""
        self.write("failures", f"{section}:{name}", {"problem": problem})

    def _date(self) -> str:
        """Later than every entry's, even where this machine's clock is behind, so that a merge keeps what is new."""
        dates = [entry["date"] for section in SECTIONS for entry in self.record[section].values()]
        after = [datetime.datetime.fromisoformat(date) + datetime.timedelta(microseconds=1) for date in dates]
        return max([datetime.datetime.now(datetime.UTC), *after]).isoformat(timespec="microseconds")

    def _save(self) -> None:
        for path in self._paths:
            save(self.record, path)
