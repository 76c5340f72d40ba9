"""The result of the cost model, and its text form. Its field names are the keys of `dasknewton plan --json`."""

from dataclasses import asdict, dataclass
from typing import Any

from dask.utils import format_bytes

from dasknewton.terminal import format_count

_MAX_LISTED_PARTITIONS = 40
_SUMMED_FIELDS = ("memory", "flops", "flops_per_cg_step", "traffic", "traffic_per_cg_step")


@dataclass(frozen=True)
class PartitionCost:
    layer: int
    input_group: int
    output_group: int
    inputs: int  # with the bias
    outputs: int
    memory: int  # bytes
    flops: int  # in an iteration, apart from CG
    flops_per_cg_step: int
    traffic: int  # bytes in an iteration, apart from CG
    traffic_per_cg_step: int


@dataclass(frozen=True)
class Plan:
    widths: tuple[int, ...]
    split: tuple[int, ...]
    weights: int
    rows: int
    iterations: int
    batch: int
    sample: int
    workers: int
    busy_workers: int  # those that the partitions and shards can occupy
    tree_depth: dict[str, int]
    memory_per_worker: int  # bytes on the most loaded, apart from the interpreter and the caller's data
    partitions: tuple[PartitionCost, ...]
    members: dict[str, int] | None = None  # of an ensemble: the count of each shape. `widths` is the first shape.

    def total(self, field: str) -> int:
        """Return the sum of a field of `PartitionCost` over the partitions."""
        return sum(getattr(partition, field) for partition in self.partitions)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {name: self.total(name) for name in _SUMMED_FIELDS[1:]}

    def __str__(self) -> str:
        has_cg = self.total("flops_per_cg_step") > 0

        def format_row(name: str, size: str, costs: list[int]) -> str:
            memory, flops, cg_flops, traffic, cg_traffic = costs
            text = f"{name:<11}{size:>14}{format_bytes(memory):>12}{format_count(flops):>8}{format_bytes(traffic):>12}"
            return text + (f"{format_count(cg_flops):>10}{format_bytes(cg_traffic):>12}" if has_cg else "")

        rows = [
            format_row(
                f"{cost.layer}: {cost.input_group},{cost.output_group}",
                f"{cost.inputs} x {cost.outputs}",
                [getattr(cost, name) for name in _SUMMED_FIELDS],
            )
            for cost in self.partitions[:_MAX_LISTED_PARTITIONS]
        ]
        omitted_count = len(self.partitions) - len(rows)
        header = f"{'partition':<11}{'weights':>14}{'memory':>12}{'flops':>8}{'traffic':>12}"
        return "\n".join(
            [
                self._describe_networks(),
                f"{self.rows:,} rows: {self.iterations:,} iterations of {self.batch:,} rows, |S| = {self.sample:,}",
                "",
                header + (f"{'flops/CG':>10}{'traffic/CG':>12}" if has_cg else ""),
                *rows,
                *([f"and {omitted_count} more"] if omitted_count else []),
                format_row("all", f"{self.weights:,}", list(map(self.total, _SUMMED_FIELDS))),
                "",
                "flops and traffic are for one iteration",
                "tree depth: " + ", ".join(f"{depth} over {name}" for name, depth in self.tree_depth.items()),
                f"memory: about {format_bytes(self.memory_per_worker)} on the most loaded worker; "
                f"{self.busy_workers} of {self.workers} can be kept busy",
            ]
        )

    __repr__ = __str__

    def _describe_networks(self) -> str:
        if self.members is None:
            return f"network {'-'.join(map(str, self.widths))}, split {'-'.join(map(str, self.split))}"
        shapes = ", ".join(f"{count} x {widths}" for widths, count in self.members.items())
        return f"ensemble of {shapes}; groups of members train independently and exchange no data"
