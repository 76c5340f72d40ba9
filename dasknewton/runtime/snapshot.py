"""The values of a pytree of handles, independent of any runtime.

One snapshot serves as the checkpoint, as the state to resume from after a worker is lost, and to let the scheduler
forget the tasks that led to the state. Blocks pass through the client one task's results at a time.
"""

import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dasknewton.runtime.base import Handle, Runtime
from dasknewton.runtime.compilation import BlockArray, list_blocks, replace_blocks

type PartReader = Callable[[], list[Any]]
type PartWriter = Callable[[int, list[Any]], PartReader]  # stores the part with this index


@dataclass(frozen=True)
class PartEntry:
    part_index: int
    position: int


def keep_in_memory(part_index: int, values: list[Any]) -> PartReader:
    return values.copy


@dataclass(frozen=True)
class Snapshot[T]:
    """`layout` is the pytree with a `PartEntry` for each block. Numbers and None stand in it as they are."""

    layout: T
    parts: list[PartReader]
    worker_indices: list[int]

    @classmethod
    def from_state(cls, runtime: Runtime, state: T, write_part: PartWriter = keep_in_memory) -> Snapshot[T]:
        part_indices: dict[Any, int] = {}  # by task
        entries: dict[Any, PartEntry] = {}  # A block that several leaves share is stored once.
        contents: list[list[Any]] = []

        def register_block(block: Any) -> Any:
            if block is None or isinstance(block, int | float):
                return block
            result, key = (block.result, block) if isinstance(block, Handle) else (None, id(block))
            if result not in part_indices:
                part_indices[result] = len(contents)
                contents.append([])
            if key not in entries:
                entries[key] = PartEntry(part_indices[result], len(contents[part_indices[result]]))
                contents[part_indices[result]].append(block)
            return entries[key]

        layout = replace_blocks(state, map(register_block, list_blocks(state)))
        parts = [write_part(index, runtime.gather_values(blocks)) for index, blocks in enumerate(contents)]
        return cls(layout, parts, [result.worker_index if result else 0 for result in part_indices])

    def restore_state(self, runtime: Runtime) -> T:
        parts = [runtime.scatter_values(read(), index) for read, index in zip(self.parts, self.worker_indices)]
        blocks = list_blocks(self.layout)
        return replace_blocks(
            self.layout, (parts[b.part_index][b.position] if isinstance(b, PartEntry) else b for b in blocks)
        )

    def read_blocks(self, subtree: Any) -> Iterator[Any]:
        """Yield the blocks of a subtree of `layout`, reading one at a time."""
        for block in list_blocks(subtree):
            yield self.parts[block.part_index]()[block.position] if isinstance(block, PartEntry) else block


def serialize_layout(tree: Any) -> Any:
    """Return a snapshot's layout as JSON. A named tuple is stored with its class name and field names."""
    match tree:
        case PartEntry(part_index, position):
            return {"entry": [part_index, position]}
        case BlockArray(chunks, blocks):
            return {"chunks": chunks, "blocks": serialize_layout(blocks)}
        case tuple() if hasattr(tree, "_asdict"):
            fields = {name: serialize_layout(value) for name, value in tree._asdict().items()}
            return {"record": type(tree).__name__, "fields": fields}
        case list() | tuple():
            return list(map(serialize_layout, tree))
    return tree


def parse_layout(saved: Any, record_types: Mapping[str, Callable[..., Any]]) -> Any:
    match saved:
        case {"entry": entry}:
            return PartEntry(*entry)
        case {"chunks": chunks, "blocks": blocks}:
            return BlockArray(tuple(map(tuple, chunks)), parse_layout(blocks, record_types))
        case {"record": name, "fields": fields}:
            return record_types[name](**{key: parse_layout(value, record_types) for key, value in fields.items()})
        case list():
            return [parse_layout(item, record_types) for item in saved]
    return saved


def serialize_part(values: Sequence[Any]) -> bytes:
    """Return nested lists of arrays, numbers and None as one `.npz` file without pickles."""
    arrays: dict[str, Any] = {}

    def register_array(array: np.ndarray | np.generic) -> dict[str, str]:
        arrays[key := f"array-{len(arrays)}"] = array
        return {"array": key}

    outline = json.dumps(list(values), default=register_array)
    np.savez(file := io.BytesIO(), outline=outline, **arrays)
    return file.getvalue()


def parse_part(content: bytes) -> list[Any]:
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        return json.loads(
            str(arrays["outline"]), object_hook=lambda item: arrays[item["array"]][()] if "array" in item else item
        )
