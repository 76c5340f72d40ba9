"""dasknewton plan"""

from argparse import Namespace
from typing import Any

from dasknewton import plan
from dasknewton.cli.inputs import open_temporary_source
from dasknewton.cli.shell import print_message
from dasknewton.cli.training import get_estimator_parameters, split_test_rows
from dasknewton.data import describe, describe_text


def main(args: Namespace) -> dict[str, Any]:
    with open_temporary_source(args) as source:
        print_message(describe_text(source))
        training_source, _ = split_test_rows(source, args.seed, args.holdout)
        fit_plan = plan(training_source, workers=args.workers, **get_estimator_parameters(args))
    print_message(str(fit_plan))
    return {**fit_plan.to_json(), "data": describe(source)}
