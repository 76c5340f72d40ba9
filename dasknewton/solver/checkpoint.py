"""Snapshots in storage: one directory for each unfinished fit, named after its settings and data.

A new generation is written beside the last one, and becomes the checkpoint when its manifest replaces the old one.
"""

import json
import os
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self
from zipfile import BadZipFile

import psutil
from filelock import FileLock, Timeout

from dasknewton import formats, locations
from dasknewton.locations import Location
from dasknewton.runtime.snapshot import PartReader, PartWriter, Snapshot, parse_part, serialize_layout, serialize_part
from dasknewton.solver.state import Record

_LOCK_NAME = "writer"
_LEASE_SECONDS = 600


@dataclass(frozen=True)
class LoopProgress:
    seed: int
    iteration: int = 0
    seconds: float = 0.0
    history: list[Record] = field(default_factory=list)


class Checkpoint:
    """The directory `name` inside `parent`. Entering the context makes this process its only writer."""

    def __init__(self, parent: Location, name: str) -> None:
        self.location = f"{locations.make_absolute(parent)}/{name}"
        self.display_name = locations.redact_credentials(self.location)
        self._lock_location = f"{self.location}/{_LOCK_NAME}"
        self._lock = None if locations.is_remote(parent) else FileLock(self._lock_location)

    def __enter__(self) -> Self:
        locations.make_directories(self.location)
        if not self._acquire_lock():
            raise FileExistsError(
                f"another running fit is writing the checkpoint {self.display_name}: wait for it, or stop it"
            )
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            if self._lock is None:
                locations.remove_file(self._lock_location)
            if not self.exists():
                locations.remove_tree(self.location)
        if self._lock is not None:
            self._lock.release()

    def exists(self) -> bool:
        return formats.read_kind(self.location) == "checkpoint"

    def read_manifest(self) -> dict[str, Any] | None:
        return formats.read_attributes(self.location, "checkpoint") if self.exists() else None

    def open_part(self, generation: str, part_index: int) -> PartReader:
        def read_part() -> list[Any]:
            try:
                return parse_part(locations.read_bytes(f"{self.location}/{generation}/{part_index}.npz"))
            except (FileNotFoundError, ValueError, EOFError, BadZipFile) as error:
                raise OSError(
                    f"the checkpoint {self.display_name} is damaged ({error}): remove it to restart"
                ) from error

        return read_part

    def write_snapshot[S](
        self, take_snapshot: Callable[[PartWriter], Snapshot[S]], progress: LoopProgress
    ) -> Snapshot[S]:
        generation = f"generation-{uuid.uuid4().hex[:12]}"
        try:
            locations.make_directories(f"{self.location}/{generation}")
            snapshot = take_snapshot(partial(self._write_part, generation))
            attributes = formats.build_format_attributes("checkpoint") | {
                "generation": generation,
                "snapshot": {"layout": serialize_layout(snapshot.layout), "worker_indices": snapshot.worker_indices},
                "progress": vars(progress),
            }
            self._commit_manifest(generation, {"zarr_format": 3, "node_type": "group", "attributes": attributes})
        finally:
            with suppress(OSError):
                self._remove_other_generations()
        return snapshot

    def remove(self) -> None:
        """Remove the checkpoint, unless a running fit has resumed it."""
        with suppress(OSError), self:
            locations.remove_file(f"{self.location}/{formats.METADATA_NAME}")

    def _commit_manifest(self, generation: str, manifest: dict[str, Any]) -> None:
        name = formats.METADATA_NAME
        self._write_file(f"{self.location}/{generation}/{name}", json.dumps(manifest).encode())
        if self._lock:
            os.replace(f"{self.location}/{generation}/{name}", f"{self.location}/{name}")
            return
        filesystem, path = locations.resolve_location(self.location)
        with locations.translate_errors(self.location):
            filesystem.cp_file(f"{path}/{generation}/{name}", f"{path}/{name}")
        self._renew_lease()

    def _remove_other_generations(self) -> None:
        current = (self.read_manifest() or {}).get("generation")
        for name in locations.list_directory(self.location) or ():
            if name.startswith("generation-") and name != current:
                locations.remove_tree(f"{self.location}/{name}")

    def _write_part(self, generation: str, part_index: int, values: list[Any]) -> PartReader:
        self._write_file(f"{self.location}/{generation}/{part_index}.npz", serialize_part(values))
        return self.open_part(generation, part_index)

    def _write_file(self, location: str, content: bytes) -> None:
        with locations.open_for_writing(location) as file, locations.translate_errors(location):
            file.write(content)
            if self._lock:
                file.flush()
                os.fsync(file.fileno())

    def _acquire_lock(self) -> bool:
        """Take a file lock, or on an object store a lease that each snapshot renews."""
        if self._lock is not None:
            with suppress(Timeout):
                self._lock.acquire(timeout=0)
            return self._lock.is_locked
        with suppress(FileNotFoundError):
            lease = json.loads(locations.read_bytes(self._lock_location))
            is_local = lease["host"] == socket.gethostname()
            if psutil.pid_exists(lease["process"]) if is_local else time.time() < lease["time"] + _LEASE_SECONDS:
                return False
        self._renew_lease()
        return True

    def _renew_lease(self) -> None:
        lease = {"host": socket.gethostname(), "process": os.getpid(), "time": time.time()}
        locations.write_bytes(self._lock_location, json.dumps(lease).encode())
