"""Prediction for every row of a `Source`, computed on the workers that hold its blocks."""

from collections.abc import Callable
from functools import partial
from itertools import batched
from typing import Any

from dasknewton.data import Rows, Source
from dasknewton.model.model import Model
from dasknewton.session import Session, read_block

_MAX_BLOCKS_PER_TASK = 4


def map_source[T](model: Model, source: Source, function: Callable[[Model, Rows], T]) -> list[T]:
    """Return `function(model, rows)` for each block of `source`, in order. `function` runs inside a task."""
    with Session() as session:

        def submit_and_gather() -> list[list[T]]:
            runtime, blocks = session.runtime, session.persist_source(source)
            map_blocks = partial(_map_blocks, function, source.select)
            submit = partial(runtime.submit_call, "predict", map_blocks, runtime.scatter_value(model))
            length = min(-(-len(blocks) // runtime.thread_count), _MAX_BLOCKS_PER_TASK)
            runs = enumerate(batched(blocks, length, strict=False))
            return runtime.gather_values([submit(index * length, *run, worker_index=index) for index, run in runs])

        return [result for results in session.run_with_retries(submit_and_gather) for result in results]


def _map_blocks[T](
    function: Callable[[Model, Rows], T], select: Any, model: Model, start: int, *blocks: Any
) -> list[T]:
    return [function(model, read_block(select, block, index)) for index, block in enumerate(blocks, start)]
