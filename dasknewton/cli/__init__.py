"""The `dasknewton` command. Third-party libraries are imported only after the arguments are parsed."""

import gc
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from types import ModuleType

from dasknewton.cli.arguments import build_parser


def _import_without_gc(name: str) -> ModuleType:
    """Imports allocate many objects and no garbage. Disabling the collector saves a quarter of the start-up time."""
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code."""
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help(sys.stderr)
        return 2
    from dasknewton.cli.shell import run_command

    def execute_command() -> None:
        with redirect_stdout(sys.stderr if args.json else sys.stdout):
            # A caller that passes `argv` owns the process, and its objects must not be frozen.
            import_command = _import_without_gc if argv is None else import_module
            result = import_command(f"dasknewton.cli.{args.command}").main(args)
        if args.json:
            print(json.dumps(result, indent=2, allow_nan=False))

    return run_command(execute_command, f"dasknewton {args.command}")
