"""The interface to the shell: messages, exit codes and signals."""

import os
import signal
import sys
import warnings
from collections.abc import Callable
from typing import TextIO

from dasknewton.cli.arguments import format_flag
from dasknewton.errors import OptionError
from dasknewton.locations import redact_credentials
from dasknewton.terminal import escape_control_characters


def print_message(text: str, file: TextIO | None = None) -> None:
    """Print `text` without control characters or the credentials of URLs."""
    print(escape_control_characters(redact_credentials(text)), file=file, flush=True)


def print_warning(message: object, *_: object, **__: object) -> None:
    """Print one line to standard error. The signature is compatible with `warnings.showwarning`."""
    print_message(f"warning: {' '.join(_format_message(message).splitlines())}", sys.stderr)


def _format_message(message: object) -> str:
    return message.format_message(format_flag) if isinstance(message, OptionError) else str(message)


def run_command(command: Callable[[], object], name: str) -> int:
    """Call `command`, and return 0, 1 for invalid input or failed I/O, or 128 plus the number of a signal.

    SIGTERM is handled like SIGINT. With DASKNEWTON_TRACEBACK=1, errors propagate.
    """
    received_signal = signal.SIGINT

    def raise_interrupt(signal_number: int, frame: object) -> None:
        nonlocal received_signal
        received_signal = signal.Signals(signal_number)
        raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGTERM, raise_interrupt)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = print_warning
            command()
        sys.stdout.flush()
    except KeyboardInterrupt as interrupt:
        print_message(". ".join([f"{name}: interrupted", *getattr(interrupt, "__notes__", ())]), sys.stderr)
        return 128 + received_signal
    except BrokenPipeError:
        # The reader, such as `head`, has exited. Without the redirection, the flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, MemoryError, ImportError) as error:
        if os.environ.get("DASKNEWTON_TRACEBACK"):
            raise
        print_message(f"{name}: error: {_format_message(error) or type(error).__name__}", sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0
