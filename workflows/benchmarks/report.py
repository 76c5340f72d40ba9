"""Tables and plots of the time-to-target benchmark and of the fits with default parameters."""

import math
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure

from workflows.benchmarks.tasks import TASKS, Task, get_epochs
from workflows.datasets import FILES, SMALL, format_score, get_metric_name
from workflows.results import EMPTY_CELL, Results, format_section, set_logarithmic_x, write_figure

LABELS = {
    "ours": "dasknewton",
    "ours-no-budget": "dasknewton, no budget",
    "jax": "JAX AdamW",
    "pytorch": "PyTorch AdamW",
    "sklearn": "scikit-learn",
    "lightgbm": "LightGBM",
}
Entries = dict[str, Any]


def _iterate_tasks(results: Results) -> Iterator[tuple[str, Task, Entries]]:
    for name, task in reversed(TASKS.items()):
        entries = {
            label: results.get(f"race/{name}/{label}") for label in (*LABELS, *task.fallbacks, "ours-to-sklearn")
        }
        if any(entries.values()):
            yield name, task, entries


def _format_result(name: str, entry: Entries | None, target: float = -math.inf, show_loss: bool = False) -> str:
    if entry is None:
        return EMPTY_CELL
    notes = [format_score(name, entry["score"])]
    notes += [f"{entry['loss']:.3f}"] * show_loss + ["below target"] * (entry["score"] < target)
    return f"{entry['seconds']:.3g} s ({', '.join(notes)})"


def compute_speedup(ours: Entries | None, peers: list[Entries | None], target: float) -> float | None:
    """Return the fastest peer's time over dasknewton's, or None unless dasknewton reaches `target`."""
    times = [peer["seconds"] for peer in peers if peer]
    return min(times) / ours["seconds"] if times and ours and ours["score"] >= target else None


def _format_ratio(ratio: float | None) -> str:
    return EMPTY_CELL if ratio is None else f"{ratio:.2f}×"


def _format_search_cost(entry: Entries | None) -> str:
    if entry is None:
        return EMPTY_CELL
    settings = entry["settings"]
    bound = "at most " if settings.get("search_on_busy_machine") else ""
    return f"{settings['search_runs']} runs, {bound}{settings['search_seconds']:.0f} s"


def format_time_to_target(results: Results) -> str:
    rows, ratios = [], []
    for name, task, entries in _iterate_tasks(results):
        ours, jax, torch = entries["ours"], entries["jax"], entries["pytorch"]
        ratios.append(compute_speedup(ours, [jax, torch], task.target))
        rows.append(
            [
                task.title,
                "-".join(map(str, task.hidden_sizes)),
                format_score(name, task.target),
                *(_format_result(name, entry, task.target) for entry in (ours, jax, torch)),
                _format_ratio(ratios[-1]),
                f"{jax['compile_seconds']:.2g} s" if jax else EMPTY_CELL,
                _format_search_cost(jax or torch),
                _format_search_cost(ours),
            ]
        )
        for label in task.fallbacks:
            ratio = compute_speedup(entries[label], [jax, torch], task.target)
            ratios[-1] = ratios[-1] or ratio
            result_cell = _format_result(name, entries[label], task.target)
            rows.append(
                [
                    f"{task.title}, with {label}",
                    "",
                    "",
                    result_cell,
                    "",
                    "",
                    _format_ratio(ratio),
                    "",
                    "",
                    _format_search_cost(entries[label]),
                ]
            )
    description = (
        "Seconds from in-memory arrays to a trained model, and its test score (accuracy, or AUC for collisions and "
        "HIGGS); medians of three seeds. Speed-up is the faster AdamW's time over dasknewton's, given only where "
        "dasknewton reaches the target; where its defaults do not, the next row that does is counted. "
        "Compilation and the searches are not timed."
    )
    if valid_ratios := [ratio for ratio in ratios if ratio]:
        mean_ratio = _format_ratio(geometric_mean(valid_ratios))
        description += f" Geometric mean over {len(valid_ratios)} of {len(ratios)} tasks: **{mean_ratio}**."
    header = ["Task", "Hidden", "Target", "dasknewton", "JAX", "PyTorch", "Speed-up", "JAX compile"]
    return format_section("Time to the target", description, [*header, "AdamW search", "dasknewton search"], rows)


def format_settings(results: Results) -> str:
    rows = []
    for _, task, entries in _iterate_tasks(results):
        if peer := entries["jax"] or entries["pytorch"]:
            hyperparameters, ours = peer["settings"]["hyperparameters"], entries["ours"]
            tuned = [hyperparameters[key] for key in ("activation", "learning_rate", "batch_size", "weight_decay")]
            budget = f"{get_epochs(ours['settings']['budget_level']):.3g}" if ours else EMPTY_CELL
            rows.append([task.title, *tuned, f"{get_epochs(hyperparameters['budget_level']):.3g}", budget])
    description = "AdamW's hyperparameters, selected on the test score, and dasknewton's `max_epochs`."
    return format_section(
        "Settings", description, ["Task", "Activation", "Rate", "Batch", "Decay", "Epochs", "dasknewton epochs"], rows
    )


def format_untuned(results: Results) -> str:
    rows = []
    for name, task, entries in _iterate_tasks(results):
        sklearn, matched = entries["sklearn"], entries["ours-to-sklearn"]
        target = sklearn["score"] if sklearn else -math.inf
        is_truncated = sklearn and sklearn["epochs"] >= task.sklearn_epochs
        rows.append(
            [
                task.title,
                _format_result(name, entries["ours-no-budget"], show_loss=True),
                _format_result(name, entries["lightgbm"], show_loss=True),
                _format_result(name, sklearn, show_loss=True)
                + (f", stopped at epoch {task.sklearn_epochs}" if is_truncated else ""),
                _format_result(name, matched, target),
                _format_ratio(compute_speedup(matched, [sklearn], target)),
            ]
        )
    description = (
        "Seconds (test score, log loss). The networks have the widths above. scikit-learn's MLP has standardised "
        "inputs and otherwise its defaults, LightGBM its defaults; both ran with one seed, as did dasknewton "
        "with no budget on collisions. The last columns give dasknewton the smallest budget that reaches "
        "scikit-learn's final score."
    )
    header = ["Task", "dasknewton, no budget", "LightGBM", "scikit-learn", "dasknewton to that score", "Speed-up"]
    return format_section("Without tuning", description, header, rows)


def format_defaults(results: Results) -> str:
    rows = []
    for name in (*FILES, *SMALL):
        ours, sklearn = (results.get(f"defaults/{name}/{label}") for label in ("ours", "sklearn"))
        if ours and sklearn:
            worse = ["score"] * (ours["score"] < sklearn["score"]) + ["loss"] * (ours["loss"] > sklearn["loss"])
            cells = (_format_result(name, entry, show_loss=True) for entry in (ours, sklearn))
            rows.append([name, f"{ours['rows']:,}", get_metric_name(name), *cells, " and ".join(worse) or EMPTY_CELL])
    description = (
        "Seconds (test score, then log loss or RMSE) of dasknewton with no arguments and of scikit-learn's default "
        "MLP on standardised inputs. Medians of three seeds on the small tables, one seed on the others."
    )
    return format_section(
        "No arguments",
        description,
        ["Data set", "Rows", "Score", "dasknewton", "scikit-learn", "dasknewton worse in"],
        rows,
    )


def plot_time_to_score(results: Results) -> str:
    task_results = list(_iterate_tasks(results))
    if not task_results:
        return ""
    column_count = min(4, len(task_results))
    row_count = math.ceil(len(task_results) / column_count)
    figure = Figure(figsize=(max(6, 3.6 * column_count), 3.1 * row_count + 0.8), layout="constrained")
    legend = {}
    for index, (name, task, entries) in enumerate(task_results):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        for color_index, (marker, (label, text)) in enumerate(zip("o*s^DP", LABELS.items())):
            if entries[label]:
                points = [*(results.get(f"race/{name}/{label}/smaller-budgets") or ()), entries[label]]
                seconds, scores = ([point[key] for point in points] for key in ("seconds", "score"))
                (legend[text],) = axes.plot(seconds, scores, marker=marker, color=f"C{color_index}")
        legend["target"] = axes.axhline(task.target, color="grey", linestyle=":")
        axes.set(title=task.title, xlabel="seconds", ylabel=f"test {get_metric_name(name)}")
        set_logarithmic_x(axes)
        # A trainer with a very low score would compress the region around the target.
        axes.set_ylim(bottom=max(axes.get_ylim()[0], task.target - 0.12), top=min(axes.get_ylim()[1], 1))
    figure.legend(
        legend.values(), legend, loc="outside lower center", ncols=7 if column_count > 2 else 3, frameon=False
    )
    write_figure(results.path.with_name("time-to-score.png"), figure)
    return "![Test score against seconds; each point is a whole run at one budget](time-to-score.png)"
