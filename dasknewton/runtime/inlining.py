"""Queued calls, and a graph rewrite that saves workers a round trip to the scheduler."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

type Key = Any


class Dependency(NamedTuple):
    """An argument that another task computes: entry `result_index` of its results, or with None all of them."""

    key: Key
    result_index: int | None


class Call(NamedTuple):
    function: Callable[..., Any]  # returns a sequence of values
    arguments: list[Any]
    worker_index: int
    is_replicable: bool = False  # faster to repeat on every worker than to wait for

    def list_dependencies(self) -> list[Key]:
        return list(dict.fromkeys(value.key for value in self.arguments if isinstance(value, Dependency)))

    def find_reads(self, key: Key) -> tuple[tuple[int, Any], ...]:
        """Return (argument position, result index) of each argument that the task `key` computes."""
        return tuple(
            (position, value.result_index)
            for position, value in enumerate(self.arguments)
            if isinstance(value, Dependency) and value.key == key
        )

    def replace_arguments(self, replacements: dict[int, Any]) -> Call:
        arguments = [replacements.get(position, value) for position, value in enumerate(self.arguments)]
        return self._replace(arguments=arguments)


@dataclass(frozen=True)
class _Composition:
    """A producer followed by its consumer. With `exports_producer`, its results follow the consumer's, reversed."""

    producer: Callable[..., Any]
    consumer: Callable[..., Any]
    consumer_argument_count: int
    reads: tuple[tuple[int, int], ...]
    exports_producer: bool = False

    def __call__(self, *arguments: Any) -> list[Any]:
        consumer_arguments = list(arguments[: self.consumer_argument_count])
        results = self.producer(*arguments[self.consumer_argument_count :])
        for position, result_index in self.reads:
            consumer_arguments[position] = results[result_index]
        return [*self.consumer(*consumer_arguments), *(results[::-1] if self.exports_producer else ())]


def inline_replicable(calls: dict[Key, Call], requested: Collection[Key]) -> dict[Key, Call]:
    """Repeat each replicable call inside the other calls that depend on it, which removes a level from the graph.

    The last such consumer on its worker exports its results for the next replicable call. `calls` are in topological
    order.
    """
    rewritten: dict[Key, Call] = {}
    exporters: dict[Key, Key] = {}
    for key, call in calls.items():
        candidates = (other for other in call.list_dependencies() if other in rewritten and other not in requested)
        producer = next((other for other in candidates if rewritten[other].is_replicable), None)
        if producer is not None and not call.is_replicable:
            call = _compose_calls(producer, rewritten[producer], call)
            if call.worker_index == rewritten[producer].worker_index:
                exporters[producer] = key
        elif exporter := exporters.get(producer):
            composition: Any = rewritten[exporter].function
            rewritten[exporter] = rewritten[exporter]._replace(function=replace(composition, exports_producer=True))
            reads = call.find_reads(producer)
            call = call.replace_arguments({position: Dependency(exporter, -1 - index) for position, index in reads})
        rewritten[key] = call
    required = {*requested}
    for key, call in reversed(rewritten.items()):
        required.update(call.list_dependencies() if key in required else ())
    return {key: call for key, call in rewritten.items() if key in required}


def _compose_calls(producer_key: Key, producer: Call, consumer: Call) -> Call:
    reads = consumer.find_reads(producer_key)
    arguments = consumer.replace_arguments({position: None for position, _ in reads}).arguments
    function = _Composition(producer.function, consumer.function, len(arguments), reads)
    return Call(function, arguments + producer.arguments, consumer.worker_index)
