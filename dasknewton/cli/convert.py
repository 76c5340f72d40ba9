"""dasknewton convert"""

from argparse import Namespace
from typing import Any

from dasknewton.cli.inputs import get_read_options, track_rows
from dasknewton.cli.shell import print_message
from dasknewton.data import convert, describe, describe_text, is_current
from dasknewton.locations import redact_credentials


def main(args: Namespace) -> dict[str, Any]:
    options = get_read_options(args)
    is_reused = is_current(args.data, args.output, options)
    with track_rows("converting") as progress:
        source = convert(args.data, args.output, options, progress, overwrite=args.force)
    print_message(describe_text(source))
    print_message(f"{args.output} is up to date" if is_reused else f"wrote {args.output}")
    return {"store": redact_credentials(args.output), "reused": is_reused, **describe(source)}
