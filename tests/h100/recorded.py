"""Ask questions about a program as compiled for a card, and compile it only if the record lacks an answer.

The tests always trace and lower today's code. The record holds the compiler's answers under a digest of what the
compiler is given, so a changed program, option, library or question is compiled again. `.ci/record_h100` rewrites it.
"""

import collections
import functools
import hashlib
import inspect
import json
import os
import re
import warnings
from pathlib import Path
from unittest import mock

import jax

import compiled
from jengine import installation
from jengine.cards import H100
from jengine.kernels import hopper

RECORD = Path(__file__).with_name("recorded.jsonl")
_LIBRARIES = (*installation.KERNEL_LIBRARIES, "nvidia-cuda-nvcc-cu12", "nvidia-cuda-nvcc")
_MOSAIC_RULE = "jax._src.pallas.mosaic_gpu.pallas_call_registration.mpmd_map_mgpu_lowering_rule"


class Program:
    """`lower` gives the lowered program, and may be called twice. `options` are XLA's."""

    def __init__(self, lower, options, card=H100.device_kind):
        self._lower = lower
        self._options = options
        with mock.patch(_MOSAIC_RULE, _kernel_as_text):
            outline = lower()
        self.out_info = outline.out_info
        # The debugging information has the operations' names, which tests read. conftest.py keeps paths out of it.
        given = [outline.as_text(debug_info=True), options, os.environ.get("XLA_FLAGS", ""), card, _setup()]
        self.digest = hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def gib(self):
        return self._answer("GiB", lambda: compiled.gib_of(self._executable))

    def count(self, part):
        return self._answer(f"count {part}", lambda: self._text.count(part))

    def lines(self, *patterns):
        """The number of lines that have all of these patterns."""

        def find():
            return sum(all(re.search(pattern, line) for pattern in patterns) for line in self._text.splitlines())

        return self._answer(f"lines {' and '.join(patterns)}", find)

    def matches(self, pattern):
        """How often each match occurs. The pattern has one group at most."""

        def find():
            return collections.Counter(re.findall(pattern, self._text))

        return collections.Counter(self._answer(f"matches {pattern}", find))

    def _answer(self, question, find):
        answer = _answers(RECORD).get((self.digest, question))
        if answer is None:
            answer = find()
        if new_record := os.environ.get("JENGINE_NEW_RECORD"):
            test = os.environ["PYTEST_CURRENT_TEST"].partition("::")[2].removesuffix(" (call)")
            line = {"test": test, "program": self.digest, "question": question, "answer": answer}
            with open(new_record, "a") as file:
                file.write(json.dumps(line) + "\n")
        return answer

    @functools.cached_property
    def _executable(self):
        warnings.warn("a program is not in the record, and so was compiled; run .ci/record_h100", stacklevel=1)
        jax.clear_caches()  # They hold the outline.
        return self._lower().compile(self._options)

    @functools.cached_property
    def _text(self):
        return compiled.text_of(self._executable)


def _kernel_as_text(context, *operands, **kernel):
    """A Mosaic kernel's jaxpr and settings stand for its code, which is slow to lower and holds paths."""
    return jax.ffi.ffi_lowering("kernel")(context, *operands, text=repr(kernel))


@functools.cache
def _answers(record):
    lines = map(json.loads, record.read_text().splitlines())
    return {(line["program"], line["question"]): line["answer"] for line in lines}


@functools.cache
def _setup():
    """The compiler, its card, the kernels' source (a jaxpr's text omits details), and the code that reads a result."""
    return [
        installation.versions(*_LIBRARIES),
        compiled.TARGET.read_text(),
        installation.source_digest(Path(hopper.__file__).parent),
        [inspect.getsource(reader) for reader in (compiled.target, compiled.text_of, compiled.gib_of, Program)],
    ]
