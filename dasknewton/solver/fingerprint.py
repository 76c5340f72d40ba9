"""The name of a fit's checkpoint: a hash of everything that determines the model."""

import hashlib
import io
import json
import pickle
from collections.abc import Sequence
from numbers import Number
from types import CodeType, FunctionType, ModuleType
from typing import Any, override

import numpy as np
from dask.tokenize import tokenize

from dasknewton import config
from dasknewton.data import Schema
from dasknewton.model import Model
from dasknewton.solver.settings import Settings, serialize_parameter


def compute_checkpoint_name(
    settings: Settings, seed: int | None, warm_start: Model | None, sources: Sequence[tuple[str, Schema]]
) -> str:
    """`sources` holds the digest and the schema of the training rows, and of the validation rows if any are given."""
    description = {
        # `max_time` only stops a fit, so it may change.
        "settings": {name: _describe_value(value) for name, value in vars(settings).items() if name != "max_time"},
        "fused-weights": config.get_max_fused_weights(),
        "window-bytes": config.get_window_bytes(),
        "seed": seed,
        "warm_start": warm_start
        and [tokenize(block) for member in warm_start.members for block in member.iterate_blocks()],
        "sources": [[digest, schema.to_json()] for digest, schema in sources],
    }
    return f"fit-{hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:16]}"


def _describe_value(value: Any) -> Any:
    try:
        return serialize_parameter(value)
    except TypeError:
        return _hash_object(value)


def _hash_object(value: Any) -> str:
    try:
        _CodePickler(file := io.BytesIO(), protocol=4).dump(value)
    except (TypeError, pickle.PicklingError) as error:
        raise ValueError(f"a fit with a checkpoint needs parameters that can be pickled, got {value!r}") from error
    return hashlib.sha256(file.getbuffer()).hexdigest()


class _CodePickler(pickle.Pickler):
    """Writes a user's object with the code of its class, in a form that is equal in every process.

    The result cannot be unpickled. Dask's tokens are no substitute: they omit a dataclass's other attributes.
    """

    @override
    def persistent_id(self, value: Any) -> Any:
        """The order of a set of strings differs between processes."""
        return sorted(map(_hash_object, value)) if type(value) in (set, frozenset) else None

    @override
    def reducer_override(self, value: Any) -> Any:
        contents: Any
        if isinstance(value, ModuleType):
            contents = [value.__name__]
        elif isinstance(value, CodeType):
            contents = value.co_code, value.co_consts, value.co_names
        elif isinstance(value, staticmethod | classmethod | property):
            contents = [value.fget if isinstance(value, property) else value.__func__]
        elif isinstance(value, FunctionType):
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            used_globals = [value.__globals__.get(name) for name in _list_names(value.__code__)]
            used_globals = [used for used in used_globals if _is_definition(used, value.__module__)]
            contents = value.__code__, value.__defaults__, value.__kwdefaults__, closure, used_globals
        elif isinstance(value, type) and value.__module__.partition(".")[0] not in ("builtins", "numpy", "dasknewton"):
            contents = [value.__qualname__] + [
                (name, attribute)
                for base in value.__mro__
                for name, attribute in vars(base).items()
                if not name.startswith("__") and _is_definition(attribute, base.__module__)
            ]
        else:
            return NotImplemented
        return list, (), None, iter(contents)  # Items are written after their list, so they may refer back to it.


def _list_names(code: CodeType) -> list[str]:
    nested_codes = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for nested in nested_codes for name in _list_names(nested))]


def _is_definition(value: Any, module_name: str) -> bool:
    """Return whether a global or a class attribute is a constant, or code of the module `module_name`."""
    if isinstance(value, FunctionType):
        return value.__module__ == module_name
    return isinstance(value, Number | str | tuple | np.ndarray | staticmethod | classmethod | property)
