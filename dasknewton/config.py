"""The Dask settings under the key `dasknewton`, with their defaults. docs/clusters.md describes each."""

import dask
from dask.utils import parse_bytes, parse_timedelta


def get_window_bytes() -> int:
    return _get_bytes("window-bytes", 1 << 27)


def get_model_bytes() -> int:
    return _get_bytes("model-bytes", 1 << 26)


def get_hold_bytes(memory_bytes: int) -> int:
    return _get_bytes("hold-bytes", memory_bytes // 4)


def get_max_fused_weights() -> int:
    return int(dask.config.get("dasknewton.fused-weights", 1 << 22))


def get_fan_in() -> int:
    fan_in = int(dask.config.get("dasknewton.fan-in", 4))
    if fan_in < 2 or fan_in & (fan_in - 1):
        raise ValueError(f"the Dask setting dasknewton.fan-in must be a power of two >= 2, got {fan_in}")
    return fan_in


def get_snapshot_seconds() -> float:
    return _get_seconds("snapshot-seconds", 5)


def get_worker_timeout() -> float:
    return _get_seconds("worker-timeout", 3600)


def get_stall_timeout() -> float:
    return _get_seconds("stall-timeout", 60)


def _get_bytes(key: str, default: int) -> int:
    return parse_bytes(dask.config.get(f"dasknewton.{key}", default))


def _get_seconds(key: str, default: float) -> float:
    return parse_timedelta(dask.config.get(f"dasknewton.{key}", default))
