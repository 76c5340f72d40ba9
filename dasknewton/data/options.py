"""Options for reading files."""

import codecs
from dataclasses import asdict, dataclass
from typing import Any

from dasknewton.errors import OptionError

TASKS = ("classification", "regression")
FORMATS = ("csv", "libsvm", "parquet")

ColumnName = str | int


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading files. None means that the value is detected from the file.

    A column is specified by name or by index, counting from 0; -1 is the last. Several labels define a multi-output
    regression. `column_names` applies to a CSV file that has no header and exactly that many columns.
    """

    label: ColumnName | tuple[ColumnName, ...] | None = None
    weight: ColumnName | None = None
    features: tuple[ColumnName, ...] = ()
    ignore: tuple[ColumnName, ...] = ()
    categorical: tuple[ColumnName, ...] = ()
    task: str | None = None
    missing: tuple[str, ...] = ()
    format: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    skip: int | None = None
    encoding: str | None = None
    date_format: str | None = None
    zero_based: bool | None = None
    n_features: int | None = None
    column_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("features", "ignore", "categorical", "column_names"):
            object.__setattr__(self, name, as_tuple(getattr(self, name)))
        object.__setattr__(self, "missing", tuple(str(value) for value in as_tuple(self.missing)))
        if isinstance(self.label, list):
            object.__setattr__(self, "label", tuple(self.label))
        if self.delimiter in ("\\t", "tab"):
            object.__setattr__(self, "delimiter", "\t")
        for name, allowed in (("task", TASKS), ("format", FORMATS), ("decimal", (".", ","))):
            if (value := getattr(self, name)) not in (None, *allowed):
                raise OptionError(f"<option:{name}> must be {' or '.join(map(repr, allowed))}, got {value!r}")
        if self.delimiter is not None and (len(self.delimiter.encode()) != 1 or self.delimiter in '"\r\n'):
            raise OptionError(
                f"<option:delimiter> must be 'tab' or one ASCII character other than a quote or newline, got "
                f"{self.delimiter!r}"
            )
        if self.skip is not None and self.skip < 0:
            raise OptionError(f"<option:skip> must be >= 0, got {self.skip}")
        if self.n_features is not None and self.n_features < 1:
            raise OptionError(f"<option:n_features> must be >= 1, got {self.n_features}")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise OptionError(
                f"<option:encoding> must be a codec such as utf-16 or cp1252, got {self.encoding!r}"
            ) from None

    def to_json(self) -> dict[str, Any]:
        """Return the options that differ from their defaults."""
        provided = {name: value for name, value in asdict(self).items() if value not in (None, ())}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in provided.items()}


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Convert None, a single value or an iterable to a tuple."""
    if value is None:
        return ()
    return (value,) if isinstance(value, str) or not hasattr(value, "__iter__") else tuple(value)
