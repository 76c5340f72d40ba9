"""dasknewton evaluate"""

from argparse import Namespace
from typing import Any

from dasknewton.cli.inputs import open_temporary_source
from dasknewton.cli.shell import print_message
from dasknewton.model import load_model
from dasknewton.reports.evaluation import evaluate_model
from dasknewton.reports.metrics import Evaluation


def print_metrics(evaluation: Evaluation, prefix: str = "") -> None:
    """Print which rows were scored, and then each metric, the primary one last."""
    print_message(f"scored on {evaluation.caption}")
    for title, value in evaluation.format_metrics().items():
        print_message(f"{prefix}{title} {value}")


def main(args: Namespace) -> dict[str, Any]:
    model = load_model(args.model)
    with open_temporary_source(args, model.schema) as source:
        evaluation = evaluate_model(model, source)
    print_metrics(evaluation)
    return evaluation.to_json()
