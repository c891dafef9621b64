"""The one error that users are meant to see."""

from collections.abc import Collection


class InputError(ValueError):
    """Bad input. The message is one line: what was expected, what was found, and the remedy."""


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    """Refuse a `value` that is not among `choices`, and list them."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"Unknown {what} {value!r}. Choose from: {', '.join(choices)}.")
