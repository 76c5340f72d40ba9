"""Tables and plots of the comparisons, and a check of each claim of the paper's supplement."""

from collections.abc import Iterator
from typing import Any

from matplotlib.figure import Figure

from workflows.datasets import format_score, get_metric_name
from workflows.paper_experiments.settings import ITERATIONS, KRONECKER_VARIANTS, NETWORKS, PROPOSED, VARIANTS
from workflows.results import EMPTY_CELL, Results, format_section, set_logarithmic_x, write_figure

COMPARISONS = {
    "Directions": ("subsampled", "diagonal", "sync-25"),
    "Levenberg-Marquardt (VI)": ("no-damping",),
    "Equation (61) (VII)": ("no-combination",),
    "Other methods": (*KRONECKER_VARIANTS, "sgd", "default"),
}
OBJECTIVE_TOLERANCE = 1.05  # the largest ratio to the proposed method's final objective that counts as reaching it
COST_TOLERANCE = 1.1  # the largest ratio of iteration times that counts as no significant extra cost
Run = dict[str, Any]


def _iterate_datasets(results: Results) -> Iterator[tuple[str, dict[str, Run]]]:
    for name in NETWORKS:
        if runs := {variant: run for variant in VARIANTS if (run := results.get(f"{name}/{variant}"))}:
            yield name, runs


def _format_number(value: float | None, format_spec: str) -> str:
    return format(value, format_spec) if value else EMPTY_CELL


def format_runs(results: Results) -> str:
    rows = []
    for name, runs in _iterate_datasets(results):
        for variant, run in runs.items():
            score, expected = format_score(name, run["score"]), NETWORKS[name].expected_accuracy
            if expected and variant == PROPOSED and run["iteration"] == ITERATIONS:
                score += f" ({'at least' if run['score'] >= expected else 'below'} {expected:.1%})"
            cells = _format_number(run["objective"], ".4f"), _format_number(run.get("cg_steps"), ",")
            rows.append([name, variant, score, *cells, run["iteration"], f"{run['seconds']:.3g}"])
    description = (
        f"One seed; scoring is not timed. `{PROPOSED}` is the proposed method. `sgd` counts epochs, and its rate is "
        "chosen beforehand, untimed, on the training objective. `default` has its own model, objective and budget."
    )
    return format_section(
        "Runs", description, ["Data set", "Variant", "Test score", "Final f", "CG steps", "Iterations", "Seconds"], rows
    )


def find_common_score_points(first: Run, second: Run) -> list[Run]:
    """Return each run's first point at the highest test score that both reach."""
    level = min(max(point["score"] for point in run["curve"]) for run in (first, second))
    return [next(point for point in run["curve"] if point["score"] >= level) for run in (first, second)]


def check_claims(runs: dict[str, Run]) -> Iterator[tuple[str, float, float, bool]]:
    """Yield each claim, its value with and without the technique, and whether it holds."""
    proposed = runs.get(PROPOSED)
    if proposed and (other := runs.get("no-damping")):
        enabled, disabled = find_common_score_points(proposed, other)
        steps = [run["cg_steps"] / run["iteration"] for run in (proposed, other)]
        yield (
            "VI: damping takes more iterations",
            enabled["iteration"],
            disabled["iteration"],
            enabled["iteration"] > disabled["iteration"],
        )
        yield (
            "VI: damping takes fewer seconds",
            enabled["seconds"],
            disabled["seconds"],
            enabled["seconds"] < disabled["seconds"],
        )
        yield "VI: damping takes fewer CG steps per iteration", steps[0], steps[1], steps[0] < steps[1]
    if proposed and (other := runs.get("no-combination")):
        enabled, disabled = find_common_score_points(proposed, other)
        yield (
            "VII: (61) takes fewer iterations",
            enabled["iteration"],
            disabled["iteration"],
            enabled["iteration"] < disabled["iteration"],
        )
        yield (
            "VII: (61) takes fewer seconds",
            enabled["seconds"],
            disabled["seconds"],
            enabled["seconds"] < disabled["seconds"],
        )
        iteration_seconds = [run["seconds"] / run["iteration"] for run in (proposed, other)]
        yield (
            "VII: (61) adds under 10% to an iteration's seconds",
            iteration_seconds[0],
            iteration_seconds[1],
            iteration_seconds[0] < COST_TOLERANCE * iteration_seconds[1],
        )


def format_claims(results: Results) -> str:
    rows = [
        [claim, name, f"{enabled:.4g}", f"{disabled:.4g}", "yes" if holds else "no"]
        for name, runs in _iterate_datasets(results)
        for claim, enabled, disabled, holds in check_claims(runs)
    ]
    description = "Iterations and seconds are counted up to the highest test score that both runs reach."
    return format_section(
        "The supplement's claims", description, ["Claim", "Data set", "With", "Without", "Holds"], sorted(rows)
    )


def format_kronecker_speedup(results: Results) -> str:
    rows = []
    for name, runs in _iterate_datasets(results):
        for variant in filter(runs.get, KRONECKER_VARIANTS if PROPOSED in runs else ()):
            level = OBJECTIVE_TOLERANCE * runs[PROPOSED]["objective"]
            paper, kronecker = (
                next((point["seconds"] for point in run["curve"] if point["objective"] <= level), None)
                for run in (runs[PROPOSED], runs[variant])
            )
            cells = [f"{kronecker:.3g}", f"{paper / kronecker:.1f}×"] if kronecker else ["not reached", EMPTY_CELL]
            rows.append([name, f"{level:.4f}", f"{paper:.3g}", variant, *cells])
    description = "Seconds to come within 5% of the proposed method's final f, on the paper's model and objective."
    header = ["Data set", "f", f"Seconds of {PROPOSED}", "Variant", "Seconds", "Speed-up"]
    return format_section("Kronecker directions", description, header, rows)


def plot_curves(results: Results) -> str:
    links = []
    for name, runs in _iterate_datasets(results):
        comparisons = {title: others for title, others in COMPARISONS.items() if runs.keys() & others} or {PROPOSED: ()}
        figure = Figure(figsize=(10, 2.9 * len(comparisons)), layout="constrained")
        best = max(run["score"] for run in runs.values())
        for axes_row, (title, others) in zip(figure.subplots(len(comparisons), 2, squeeze=False), comparisons.items()):
            variants = (PROPOSED, *others)
            for axes, x_key in zip(axes_row, ("iteration", "seconds")):
                for variant in filter(runs.get, variants):
                    x, y = ([point[key] for point in runs[variant]["curve"]] for key in (x_key, "score"))
                    label = "sgd (epochs)" if variant == "sgd" else variant
                    axes.plot(x, y, marker="o", markevery=[-1], label=label, color=f"C{variants.index(variant)}")
                axes.set(title=f"{name}: {title}", xlabel=x_key, ylabel=f"test {get_metric_name(name)}")
                if "sgd" in others:
                    set_logarithmic_x(axes)
                min_score = min(runs[variant]["score"] for variant in filter(runs.get, variants)) - 0.08
                axes.set_ylim(max(axes.get_ylim()[0], min_score), min(axes.get_ylim()[1], best + 0.02))
            axes_row[0].legend(loc="lower right")
        write_figure(results.path.with_name(f"{name}.png"), figure)
        links.append(f"![Test score on {name} against iterations and seconds]({name}.png)")
    return "\n\n".join(links)
