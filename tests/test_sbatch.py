"""examples/train.sbatch, with stand-ins for SLURM's commands. test_runs.py has the save after SIGTERM."""

import os
import re
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "examples/train.sbatch"
ARGUMENTS = ["my config.yaml", "data.train=*.jsonl"]
VERIFY, TRAIN = (["--kill-on-bad-exit", "jengine", command, *ARGUMENTS] for command in ("verify", "train"))
STOP, REQUEUE = ["--signal=TERM", "41"], ["requeue", "41"]
# It exits with the status in the variable `verify` or `train`. In the command that `notice` names, it first signals the
# script, waits to be stopped, and takes a moment to save.
SRUN = """
if [[ $3 == "$notice" ]]; then
  kill -USR1 $PPID
  until [[ -e stopped ]] || ((SECONDS > 20)); do sleep 0.01; done
  sleep 0.1
  echo saved >>calls
fi
exit "${!3:-0}"
"""
NOTICE, SAVED = {"notice": "train", "train": "143"}, [VERIFY, TRAIN, STOP, ["saved"]]


def test_the_script_gets_notice_before_the_time_limit():
    header = SCRIPT.read_text().partition("\nset ")[0]  # sbatch reads no option after the first command.
    options = dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", header, re.M))
    assert re.fullmatch(r"B:USR1@\d{3,}", options["signal"]) and "requeue" in options
    assert (options["mem"], options["open-mode"]) == ("0", "append")  # A requeued job would otherwise empty its log.


@pytest.mark.parametrize(
    ("variables", "calls", "status"),
    [
        ({}, [VERIFY, TRAIN], 0),
        ({"verify": "1"}, [VERIFY], 1),
        ({"train": "2"}, [VERIFY, TRAIN], 2),
        ({"train": "143"}, [VERIFY, TRAIN], 143),  # What Slurm 22.05 gives when one task of two exits with 2.
        (NOTICE, [*SAVED, REQUEUE], 143),
        (NOTICE | {"train": "137"}, [*SAVED, REQUEUE], 137),
        (NOTICE | {"train": "0"}, SAVED, 0),
        ({"notice": "verify"}, [VERIFY, STOP, ["saved"]], 143),
        (NOTICE | {"SLURM_RESTART_COUNT": "30"}, SAVED, 143),
        (NOTICE | {"SLURM_RESTART_COUNT": "30", "MAX_REQUEUES": "31"}, [*SAVED, REQUEUE], 143),
    ],
)
def test_a_job_is_requeued_after_the_notice_and_its_save_and_not_otherwise(tmp_path, variables, calls, status):
    for name, end in (("srun", SRUN), ("scancel", ": >stopped"), ("scontrol", "")):
        (tmp_path / name).write_text(f'#!/bin/bash\nIFS="|"; echo "$*" >>calls\n{end}\n')
        (tmp_path / name).chmod(0o755)
    (tmp_path / "other.jsonl").touch()
    job = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "41", "SLURM_CPUS_PER_TASK": "64"}
    ended = subprocess.run(["/bin/bash", SCRIPT, *ARGUMENTS], cwd=tmp_path, env=job | variables, timeout=60)
    assert [line.split("|") for line in (tmp_path / "calls").read_text().splitlines()] == calls
    assert ended.returncode == status
