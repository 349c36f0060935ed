"""The command line. Heavy modules are imported by the commands that need them, so `--help` is quick."""

import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import typer

from kernelwright.cli import cluster_commands, dataset, race, regions, terminal  # noqa: F401 - they add their commands
from kernelwright.cli.commands import app
from kernelwright.core.errors import JudgeError, KernelwrightError, TaskError, UsageError

INTERRUPTED = 130


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C: keep the best so far
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    """Run one command and return its exit code."""
    as_json = "--json" in arguments
    command = typer.main.get_command(app)
    try:
        with command.make_context("kernelwright", list(arguments) or ["--help"]) as context:
            return int(command.invoke(context) or 0)
    except typer.Exit as stop:
        return stop.exit_code
    except (KeyboardInterrupt, typer.Abort):
        _fail("error", "Interrupted. Whatever was verified so far has been kept.", as_json)
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as raised:
        error = _explained(raised)
        _fail("unusable_task" if isinstance(error, TaskError) else "error", str(error), as_json)
        return error.exit_code


def _explained(error: Exception) -> KernelwrightError:
    if isinstance(error, KernelwrightError):
        return error
    if hasattr(error, "format_message"):  # from the parser, whose classes Typer does not export
        path = getattr(getattr(error, "ctx", None), "command_path", "kernelwright")
        return UsageError(error.format_message(), f"See `{path} --help`.")
    if isinstance(error, MemoryError):
        return JudgeError("There is too little memory", "Close other programs, or choose smaller sizes with --set.")
    terminal.note(traceback.format_exc())
    return JudgeError(f"Internal error: {type(error).__name__}: {error}", "Please report it, with the traceback above.")


def _fail(verdict: str, reason: str, as_json: bool) -> None:
    terminal.complain(reason)
    if as_json:
        terminal.print_json({"verdict": verdict, "reason": reason})
