"""A graph on placeholder inputs, optimised once and then submitted many times under new keys."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task

from dasknewton.graphs.blockwise import BlockwiseOps
from dasknewton.graphs.ops import Array

type Key = tuple[Any, ...]
type Origin = tuple[int | None, int]  # (task index, result index), or (None, input index)

_GENERIC_NAMES = ("tree-sum", "rows", "momentum", "forward")  # A task merged with another takes the other's name.


@dataclass(frozen=True, eq=False)
class Program:
    """Graph nodes that run sequentially inside one Dask task."""

    inputs: tuple[Key, ...]
    nodes: tuple[Task, ...]
    results: tuple[Key, ...]

    def __call__(self, *inputs: Any) -> list[Any]:
        values: dict[Any, Any] = dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            values[node.key] = node(values)
        return [values[key] for key in self.results]


@dataclass(frozen=True)
class TemplateTask:
    name: str
    program: Program
    arguments: tuple[Origin, ...]
    worker_index: int | None  # None follows the first argument
    is_replicable: bool


@dataclass(frozen=True)
class Template:
    tasks: tuple[TemplateTask, ...]  # in topological order
    outputs: tuple[Origin, ...]


@dataclass(eq=False)
class _NodeGroup:
    """The nodes of one future task."""

    name: str
    worker_index: int | None
    is_isolated: bool  # It is never merged into its producer.
    is_replicable: bool = False
    keys: list[Key] = field(default_factory=list)


def compile_template(ops: BlockwiseOps, inputs: Sequence[Array], outputs: Sequence[Array]) -> Template:
    """Cull the graph of `outputs`, and merge the nodes that gain nothing from being separate tasks."""
    output_keys = _list_block_keys(outputs)
    graph = dict(HighLevelGraph.merge(*(array.dask for array in outputs))) if outputs else {}
    nodes = _cull_graph(graph, output_keys, list(ops.annotations))
    groups = _merge_chains(_group_nodes(nodes, ops, set(output_keys)), nodes)
    owners = {key: group for group in groups for key in group.keys}

    def add_node(key: Key, group: _NodeGroup, body: dict[Key, Task], arguments: dict[Key, None]) -> None:
        for dependency in sorted(nodes[key].dependencies):
            if dependency in nodes and dependency not in owners and dependency not in body:
                add_node(dependency, group, body, arguments)
            elif dependency not in body and owners.get(dependency) is not group:
                arguments[dependency] = None
        body[key] = nodes[key]

    contents: list[tuple[dict[Key, Task], dict[Key, None]]] = [({}, {}) for _ in groups]
    for group, content in zip(groups, contents):
        for key in group.keys:
            add_node(key, group, *content)

    exported_keys = {*output_keys, *(key for _, arguments in contents for key in arguments)}
    origins: dict[Key, Origin] = {key: (None, index) for index, key in enumerate(_list_block_keys(inputs))}
    tasks = []
    for task_index, (group, (body, arguments)) in enumerate(zip(groups, contents)):
        results = tuple(key for key in group.keys if key in exported_keys)
        origins |= {key: (task_index, result_index) for result_index, key in enumerate(results)}
        program = Program(tuple(arguments), tuple(body.values()), results)
        argument_origins = tuple(origins[key] for key in arguments)
        tasks.append(TemplateTask(group.name, program, argument_origins, group.worker_index, group.is_replicable))
    return Template(tuple(tasks), tuple(origins[key] for key in output_keys))


def _list_block_keys(arrays: Sequence[Array]) -> list[Key]:
    return [(array.name, *index) for array in arrays for index in np.ndindex(array.numblocks)]


def _cull_graph(graph: dict[Any, Task], output_keys: list[Key], layer_names: list[str]) -> dict[Key, Task]:
    """Return the nodes that `output_keys` depend on, in the order of construction."""
    visited: set[Key] = set()
    stack = list(output_keys)
    while stack:
        if (key := stack.pop()) in graph and key not in visited:
            visited.add(key)
            stack.extend(graph[key].dependencies)
    ranks = {name: rank for rank, name in enumerate(layer_names)}
    return {key: graph[key] for key in sorted(visited, key=lambda key: (ranks[key[0]], key[1:]))}


def _group_nodes(nodes: dict[Key, Task], ops: BlockwiseOps, output_keys: set[Key]) -> list[_NodeGroup]:
    """Group nodes by their annotations. A node that merges with its consumers is in no group: each gets a copy."""
    placement = ops.placement
    owners: dict[Key, _NodeGroup] = {}
    fused_groups: dict[Any, _NodeGroup] = {}
    for key in nodes:
        annotation = ops.annotations[key[0]]
        if annotation.merges_with == "consumer" and key not in output_keys:
            continue
        producers, is_isolated = _find_producers(key, nodes, owners), annotation.merges_with == "nothing"
        if annotation.merges_with == "producer" and len(producers) == 1:
            (group,) = producers
        elif fusion_group := annotation.fusion_group:
            worker_index: int | None
            unit: Any
            match fusion_group.scope:
                case "all":
                    worker_index = unit = 0
                case "worker":
                    worker_index = unit = placement.get_worker_index(annotation, key)
                case "thread":
                    worker_index = placement.get_worker_index(annotation, key)
                    unit = placement.thread_indices[annotation.get_partition(key)]
                case "route":  # It runs where its blocks were computed, once for each destination.
                    worker_index = None
                    unit = (*producers, placement.get_worker_index(replace(annotation, index="io"), key))
            group = _NodeGroup(
                fusion_group.name.rpartition("-")[0], worker_index, is_isolated, fusion_group.is_replicable
            )
            group = fused_groups.setdefault((fusion_group, unit), group)
        else:
            group = _NodeGroup(key[0].rpartition("-")[0], placement.get_worker_index(annotation, key), is_isolated)
        group.keys.append(key)
        owners[key] = group
    return list(dict.fromkeys(owners.values()))


def _find_producers(key: Key, nodes: dict[Key, Task], owners: dict[Key, _NodeGroup]) -> set[_NodeGroup]:
    """Return the groups that the node `key` reads from, including through the nodes that are copied into it."""
    producers: set[_NodeGroup] = set()
    for dependency in nodes[key].dependencies & nodes.keys():
        producers |= {owners[dependency]} if dependency in owners else _find_producers(dependency, nodes, owners)
    return producers


def _merge_chains(groups: list[_NodeGroup], nodes: dict[Key, Task]) -> list[_NodeGroup]:
    """Merge each group into its only producer if it is that producer's only consumer, and sort topologically."""
    owners = {key: group for group in groups for key in group.keys}
    producers = {
        group: set().union(*(_find_producers(key, nodes, owners) for key in group.keys)) - {group} for group in groups
    }
    consumer_counts = Counter(source for sources in producers.values() for source in sources)
    ranks = {group: rank for rank, group in enumerate(groups)}
    merged_into: dict[_NodeGroup, _NodeGroup] = {}

    def visit_group(group: _NodeGroup) -> None:
        sources = sorted(producers[group], key=ranks.__getitem__)
        for source in sources:
            if source not in merged_into:
                visit_group(source)
        head = merged_into[sources[0]] if len(sources) == 1 and consumer_counts[sources[0]] == 1 else None
        if head is not None and not group.is_isolated and group.worker_index in (None, head.worker_index):
            head.keys.extend(group.keys)
            head.is_replicable &= group.is_replicable
            head.name = group.name if head.name in _GENERIC_NAMES else head.name
        else:
            head = group
        merged_into[group] = head

    for group in groups:
        if group not in merged_into:
            visit_group(group)
    return list(dict.fromkeys(merged_into.values()))
