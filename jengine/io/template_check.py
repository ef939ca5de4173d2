"""Refuse a chat template that would never finish. A template is a program, and may come from anyone."""

import functools
import json
import os
import subprocess
import sys
from typing import Any

from jengine.errors import ConfigError

_SECONDS, _GIB = 3, 1
_OUT_OF_MEMORY = 86
# It runs in a process of its own, since nothing else limits both time and memory. Any other error is transformers' to
# report. The process imports only Jinja, and so lacks a few of transformers' functions.
_TRIAL = r"""
import json, re, resource, sys
from jinja2.sandbox import ImmutableSandboxedEnvironment
source, inputs, seconds, memory, out_of_memory = json.load(sys.stdin)
resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
source = re.sub(r"{%[-+]?\s*(end)?generation\s*[-+]?%}", "", source)
environment = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
environment.filters["tojson"] = lambda value, *_, **__: json.dumps(value)
for given in inputs:
    try:
        environment.from_string(source).render(given, strftime_now=str)
    except MemoryError:
        sys.exit(out_of_memory)
    except Exception:
        pass
"""
_TOOL = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
_QUESTION, _REPLY = {"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}
_INPUTS = (
    {"messages": [_QUESTION, _REPLY], "add_generation_prompt": False},
    {"messages": [{"role": "system", "content": "."}, _QUESTION, _REPLY, _QUESTION], "add_generation_prompt": True},
    {
        "messages": [_QUESTION, _REPLY | {"tool_calls": [_CALL]}, {"role": "tool", "content": "1"}, _REPLY],
        "tools": [{"type": "function", "function": _TOOL}],
    },
)


def check_template(tokenizer: Any, name: str) -> None:
    given, tokens = tokenizer.chat_template, json.dumps(tokenizer.special_tokens_map, default=str)
    for source in given.values() if isinstance(given, dict) else [given]:
        if isinstance(source, str) and not _finishes(source, tokens):
            raise ConfigError(f"{name} takes over {_SECONDS} s or {_GIB} GiB for a short chat; look for a loop in it")


def syntax_error(name: str, error: Any) -> ConfigError:
    return ConfigError(f"{name} has a syntax error in line {error.lineno}: {error.message}")


@functools.lru_cache(maxsize=64)
def _finishes(source: str, special_tokens: str) -> bool:
    inputs = [one | json.loads(special_tokens) for one in _INPUTS]
    given = json.dumps([source, inputs, _SECONDS, _GIB * 2**30, _OUT_OF_MEMORY])
    # The path is this process's own, and a preloaded allocator would reserve more than the limit.
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "LD_PRELOAD": ""}
    command = [sys.executable, "-S", "-P", "-c", _TRIAL]
    status = subprocess.run(command, input=given.encode(), env=variables, capture_output=True, check=False).returncode
    return status >= 0 and status != _OUT_OF_MEMORY
