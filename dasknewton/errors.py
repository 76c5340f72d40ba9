"""Errors that name an option, so that each interface can spell it in its own way."""

import re
from collections.abc import Callable

_OPTION = re.compile(r"<option:(\w+)>")


class OptionError(ValueError):
    """A `ValueError` whose message refers to options as `<option:name>`, where `name` is the Python parameter."""

    def format_message(self, format_option: Callable[[str], str]) -> str:
        """Return the message with each option name replaced by `format_option(name)`."""
        return _OPTION.sub(lambda match: format_option(match[1]), self.args[0])

    def __str__(self) -> str:
        return self.format_message(lambda name: f"`{name}`")


class OutputExistsError(OptionError, FileExistsError):
    """An output exists, and `overwrite` is false."""
