"""Quality checks, as shown in reports and stored in result.json."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    """One finding about a result. A failed check is a warning; a result that must not be used is an `InputError`."""

    name: str
    passed: bool
    message: str
    value: float | None = None
