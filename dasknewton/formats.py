"""The root attributes that identify a directory as a dasknewton store, model or checkpoint (its *kind*)."""

import json
from typing import Any

from dasknewton.locations import Location, is_http, join_location, path_exists, read_bytes, redact_credentials

FORMAT_VERSIONS = {"store": 1, "model": 2, "checkpoint": 2}  # the version written, and the highest that is read
METADATA_NAME = "zarr.json"
_FORMAT_PREFIX = "dasknewton-"


def build_format_attributes(kind: str) -> dict[str, Any]:
    """Return the root attributes that identify a Zarr group as `kind`."""
    return {"format": _FORMAT_PREFIX + kind, "version": FORMAT_VERSIONS[kind]}


def _read_root_attributes(location: Location) -> dict[str, Any]:
    try:
        return dict(json.loads(read_bytes(join_location(location, METADATA_NAME)))["attributes"])
    except FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, KeyError, TypeError:
        return {}


def _get_kind(attributes: dict[str, Any]) -> str | None:
    name = str(attributes.get("format"))
    return name.removeprefix(_FORMAT_PREFIX) if name.startswith(_FORMAT_PREFIX) else None


def read_kind(location: Location) -> str | None:
    """Return "store", "model" or "checkpoint", or None if `location` is none of them."""
    try:
        return _get_kind(_read_root_attributes(location))
    except OSError as error:
        # For a missing key, S3 answers 403 without the ListBucket permission, and a web server with any status.
        if isinstance(error, PermissionError) or is_http(location):
            return None
        raise


def read_attributes(location: Location, kind: str) -> dict[str, Any]:
    """Return the root attributes of `location`, which must be of `kind` and of a supported version."""
    attributes, name = _read_root_attributes(location), redact_credentials(location)
    actual_kind = _get_kind(attributes)
    if actual_kind is None:
        if not path_exists(location):
            raise FileNotFoundError(f"there is no {kind} at {name}")
        raise ValueError(f"{name} is not a dasknewton {kind}, or its {METADATA_NAME} is missing or corrupt")
    if actual_kind != kind:
        raise ValueError(f"{name} is a dasknewton {actual_kind}, not a {kind}")
    if attributes["version"] > FORMAT_VERSIONS[kind]:
        raise ValueError(
            f"{name} has format version {attributes['version']}, and this release reads versions up to "
            f"{FORMAT_VERSIONS[kind]}: upgrade dasknewton"
        )
    return attributes
