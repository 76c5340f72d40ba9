"""Compiles, submits and snapshots graphs, on threads or on a cluster."""

from dasknewton.runtime.base import Handle, Runtime, WorkersLost
from dasknewton.runtime.compilation import BlockArray, Executor, compile_function
from dasknewton.runtime.selection import connect, create_local_runtime, create_runtime, get_active_client

__all__ = [
    "BlockArray",
    "Executor",
    "Handle",
    "Runtime",
    "WorkersLost",
    "compile_function",
    "connect",
    "create_local_runtime",
    "create_runtime",
    "get_active_client",
]
