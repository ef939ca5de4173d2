"""Run a command, and turn its errors into a message and an exit status."""

import gc
import io
import logging
import os
import sys
import threading
import warnings
from collections.abc import Sequence

from jengine.cli.commands import parse
from jengine.cli.terminal import LogHandler, drop_unwritable_output, say
from jengine.errors import JengineError, memory_advice

_LEAVING_SECONDS = 20


def main(argv: Sequence[str] | None = None) -> int:
    status = 1
    try:
        status = _run(argv)
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else 1
        raise
    finally:
        drop_unwritable_output()
        if status:
            _leave_soon(status)
    return status


def _leave_soon(status: int) -> None:
    """Force the exit after a while. JAX would wait minutes for the other processes, which may be waiting for us."""
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        timer = threading.Timer(_LEAVING_SECONDS, os._exit, [status])
        timer.daemon = True
        timer.start()


def _run(argv: Sequence[str] | None) -> int:
    args = parse(argv)
    gc.set_threshold(50_000)  # Importing and tracing make many objects, and collecting after every 700 takes seconds.
    if argv is None and args.command in ("chat", "serve"):
        # Where transformers finds PyTorch, it takes seconds to import it. No code of the user's runs in this process.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Pillow's warning would come before jengine's own, lower limit on an image's pixels is reported.
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")
    logger = logging.getLogger("jengine")
    handler = LogHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        status = args.run(args) or 0
        sys.stdout.flush()
    except JengineError as error:
        say(f"jengine: error: {error}")
        return 2
    except RuntimeError as error:
        if not (advice := memory_advice(error)):
            raise
        say(f"jengine: error: {advice} ({str(error).splitlines()[0]})")
        return 2
    except KeyboardInterrupt:
        say("jengine: interrupted")
        return 130
    except BrokenPipeError:  # As under `| head`.
        return 141
    except OSError as error:
        say(f"jengine: error: {error}")
        return 2
    except MemoryError as error:
        say(f"jengine: error: the host ran out of memory{f' ({error})' if str(error) else ''}")
        return 2
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
    return status
