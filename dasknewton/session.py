"""A runtime that is replaced when its workers change, and the blocks of data that it holds."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import batched
from typing import Any, Self

from dask.delayed import Delayed

from dasknewton import config, data
from dasknewton.data import Rows, Source
from dasknewton.kernels import sums
from dasknewton.runtime import Handle, Runtime, WorkersLost, create_runtime

MAX_RETRIES = 10  # consecutive, with no progress between them
_MAX_BLOCKS_PER_TASK = 16
_MERGE_FAN_IN = 8


class Session:
    def __init__(self, log_message: Callable[[str], None] = lambda _: None) -> None:
        self.log_message = log_message
        self.retry_count = 0
        self._persisted: dict[int, tuple[Any, list[Any]]] = {}
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard_runtime()
        self._exit_stack.close()

    @cached_property
    def runtime(self) -> Runtime:
        return create_runtime(self.log_message)

    def discard_runtime(self) -> None:
        """Close the runtime. The next one uses the workers that are connected by then."""
        self._persisted.clear()
        if runtime := self.__dict__.pop("runtime", None):
            runtime.close()

    def prepare_exit(self) -> None:
        """Call `Runtime.prepare_exit`. Raise `WorkersLost` if the runtime has been discarded."""
        if "runtime" not in self.__dict__:
            raise WorkersLost("the runtime has been closed")
        self.runtime.prepare_exit()

    def run_with_retries[T](self, operation: Callable[[], T]) -> T:
        """Call `operation`, and again on the remaining workers whenever it loses one."""
        while True:
            try:
                return operation()
            except WorkersLost as error:
                self.retry_count += 1
                if self.retry_count > MAX_RETRIES:
                    raise ConnectionError(
                        f"Workers were lost {self.retry_count} times with no progress in between ({error}). "
                        "See their logs; the usual cause is insufficient memory."
                    ) from error
                self.log_message(f"{error}; resuming from the last snapshot")
            self.discard_runtime()

    def create_temporary_directory(self) -> str:
        """Return a directory that is removed when the session ends."""
        return self._exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="dasknewton-"))

    def spill_source(self, source: Source) -> Source:
        """On threads, compute a Dask collection that is too large for memory into a temporary store."""
        if not isinstance(source.blocks[0], Delayed) or self.run_with_retries(lambda: self.runtime.is_remote):
            return source
        if 4 * source.n_rows * source.schema.n_features <= config.get_hold_bytes(
            self.runtime.get_available_memory()[0]
        ):
            return source
        data.write_store(source, path := f"{self.create_temporary_directory()}/rows.zarr")
        return replace(data.open_store(path), name=source.name)

    def persist_source(self, source: Source) -> list[Any]:
        """Return a task argument for each block of `source`, which `read_block` turns into rows."""
        if id(source.blocks) not in self._persisted:
            self._persisted[id(source.blocks)] = source.blocks, self.runtime.persist_blocks(source.blocks)
        return self._persisted[id(source.blocks)][1]

    def reduce_source[T](
        self, name: str, source: Source, map_block: Callable[[Rows, int], T], merge: Callable[[T, T], T]
    ) -> Handle:
        """Submit `map_block(rows, block_index)` for every block, merged in an order that no cluster changes."""
        submit, blocks = self.runtime.submit_call, self.persist_source(source)
        length = min(1 << (max(len(blocks) // self.runtime.thread_count, 1).bit_length() - 1), _MAX_BLOCKS_PER_TASK)
        parts = [
            submit(name, _reduce_blocks, source.select, map_block, merge, index * length, *run, worker_index=index)
            for index, run in enumerate(batched(blocks, length, strict=False))
        ]
        while len(parts) > 1:
            parts = [
                submit("tree-sum", _merge_parts, merge, *run) for run in batched(parts, _MERGE_FAN_IN, strict=False)
            ]
        return parts[0]


def read_block(select: Callable[[Rows, int], Rows], block: Any, block_index: int) -> Rows:
    return select(block() if callable(block) else Rows(*block), block_index)


def _reduce_blocks(select: Any, map_block: Any, merge: Any, start: int, *blocks: Any) -> Any:
    results = (map_block(read_block(select, block, index), index) for index, block in enumerate(blocks, start))
    return sums.reduce_pairwise(results, merge)


def _merge_parts(merge: Any, *parts: Any) -> Any:
    return sums.reduce_pairwise(parts, merge)
