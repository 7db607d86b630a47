"""Running a subcommand, and turning whatever stops it into one line and an exit status."""

import io
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module

from pgmjax.cli.arguments import parse
from pgmjax.core.errors import Error

_BAD_INPUT = 2
# What a shell reports for a process that SIGINT or SIGPIPE has ended.
_INTERRUPTED, _CLOSED_PIPE = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    try:
        _run(parse(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except BrokenPipeError:
        _discard_output()
        return _CLOSED_PIPE
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Error as error:
        return _fail(error)
    except MemoryError:
        return _fail("out of memory; a lower --memory-limit makes the work go in smaller pieces")
    except OSError as error:
        # Readers and --output report their own failures, which leaves standard output.
        _discard_output()
        return _fail(f"cannot write the results: {error.strerror}")
    return 0


def _run(arguments: Namespace) -> None:
    from pgmjax.core.options import options

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    command = import_module(f"pgmjax.cli.{arguments.command}")
    with (
        warnings.catch_warnings(),
        options(memory_limit=arguments.memory_limit, work_limit=arguments.work_limit),
    ):
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        command.run(arguments)


def _say(kind: str, message: object) -> None:
    print(f"pgmjax: {kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)


def _fail(message: object) -> int:
    _say("error", message)
    return _BAD_INPUT


def _discard_output() -> None:
    """Keep Python from failing again when it flushes standard output on the way out."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
