"""The entry point: runs one command, and converts errors and signals to exit codes."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr
from typing import Any

from scanner.cli.commands import nightly
from scanner.cli.parser import build_parser
from scanner.errors import ExitCode, ShardscanError, format_traceback
from scanner.utils.redaction import redact_credentials
from scanner.utils.text import sanitize_for_terminal


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command. This installs handlers for SIGTERM and SIGINT.

    Args:
        arguments: The command and its options. The default is `sys.argv[1:]`.

    Returns:
        The exit code, one of the values of `ExitCode`.

    Raises:
        SystemExit: `arguments` is invalid, or has `--help` or `--version`.
    """
    options = _parse_arguments(arguments)

    from scanner.storage.retry import cancel_retries  # after parsing, so that `--help` stays fast

    is_interrupted = False

    def handle_signal(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        cancel_retries()  # threads that are retrying a storage request would delay the exit
        raise KeyboardInterrupt

    # `ray job stop` and schedulers send SIGTERM. Treat it as Ctrl-C, which releases the lease.
    signal.signal(signal.SIGTERM, handle_signal)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, handle_signal)
    try:
        exit_code: int = options.pop("run_command")(**options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ExitCode.SUCCESS
    except (Exception, KeyboardInterrupt) as error:  # the top level of the process
        # DuckDB converts KeyboardInterrupt to its own errors, so the type is not sufficient.
        if is_interrupted or isinstance(error, KeyboardInterrupt):
            print("\nshardscan: interrupted. The same command resumes.", file=sys.stderr)
            return ExitCode.INTERRUPTED
        if isinstance(error, ShardscanError):
            print(sanitize_for_terminal(f"shardscan: {error}"), file=sys.stderr)
            return error.exit_code
        # Python's own handler would print credentials, and exit with the code of a failed policy.
        print(format_traceback(error).rstrip("\n"), file=sys.stderr)
        return ExitCode.INTERNAL_ERROR
    return exit_code


def _parse_arguments(arguments: Sequence[str] | None) -> dict[str, Any]:
    """Parse with redacted errors: argparse quotes a rejected argument, which may be a URL."""
    error_output = io.StringIO()
    try:
        with redirect_stderr(error_output):
            return vars(build_parser().parse_args(arguments))
    except SystemExit as error:
        if error.code:
            command_line = sys.argv[1:] if arguments is None else arguments
            nightly.record_usage_error(command_line, error_output.getvalue())
        raise
    finally:
        if message := error_output.getvalue():
            sys.stderr.write(redact_credentials(message))
