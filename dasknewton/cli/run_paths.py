"""The paths that a training run writes."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Self

from filelock import FileLock, Timeout

from dasknewton.formats import read_kind
from dasknewton.locations import is_remote, join_location, list_directory, make_absolute, redact_credentials
from dasknewton.outputs import check_output

_REPORT_NAMES = {
    "report": "report.html",
    "picture": "curves.png",
    "history": "history.csv",
}  # by key of the JSON output


@dataclass(frozen=True)
class RunPaths:
    """The model's path, the checkpoint directory, and the prefix of all other outputs."""

    model: str
    prefix: str
    checkpoint: str | None

    @classmethod
    def from_directory(cls, directory: str) -> Self:
        prefix = directory.rstrip("/") + "/"
        return cls(f"{prefix}model.zarr", prefix, f"{prefix}checkpoint")

    @classmethod
    def from_model_path(cls, model: str) -> Self:
        prefix = model.rstrip("/").removesuffix(".zarr") + "."
        return cls(model, prefix, f"{prefix}checkpoint")

    @property
    def reports(self) -> dict[str, str]:
        return {key: self.prefix + name for key, name in _REPORT_NAMES.items()}

    def has_checkpoint(self) -> bool:
        """Return whether the checkpoint directory contains a fit that can be resumed."""
        if self.checkpoint is None:
            return False
        names = list_directory(self.checkpoint) or []
        return any(read_kind(join_location(self.checkpoint, name)) == "checkpoint" for name in names)

    def check_writable(self, inputs: Sequence[str | None], overwrite: bool) -> None:
        """Raise before training the errors that writing the outputs would raise after it."""
        check_output(self.model, "model", inputs=inputs, overwrite=overwrite)
        for path in self.reports.values():
            check_output(path, "file", inputs=inputs, overwrite=overwrite)
        for path in filter(None, [self.checkpoint, *self.reports.values()]):
            if f"{make_absolute(path)}/".startswith(f"{make_absolute(self.model)}/"):
                raise ValueError(f"{path} must be outside the model {self.model}")

    @contextmanager
    def lock_outputs(self) -> Iterator[None]:
        """Exclude other runs with these paths, which would replace or remove this run's temporary stores.

        The lock of a URL covers only this machine.
        """
        model = make_absolute(self.model)
        directory = tempfile.gettempdir() if is_remote(model) else os.path.dirname(model)
        digest = hashlib.sha256(os.fsencode(redact_credentials(model))).hexdigest()[:16]
        lock = FileLock(os.path.join(directory, f".dasknewton-{digest}.lock"), timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise FileExistsError(f"another process is training {self.model}: wait for it, or stop it") from None
        try:
            yield
        finally:
            with suppress(OSError):
                os.remove(lock.lock_file)  # safe while held: filelock rejects a lock on an unlinked file
            lock.release()
