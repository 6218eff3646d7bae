"""What calls raise."""


class AttndError(Exception):
    """The base of this package's exceptions."""

    address: str = ""
    """The daemon's, if the error comes from one."""


class Refused(AttndError):
    """The call changed nothing. Each of the contract's reasons has a subclass."""

    reason = ""
    group: str | None = None
    """In a cluster, the label of the group in which a daemon refused a step."""


class Malformed(Refused, ValueError):
    """The call breaks a rule of the contract."""

    reason = "malformed"


class OverLimit(Refused):
    """The call is past one of the cache's limits: split it."""

    reason = "over-limit"


class StaleHandle(Refused):
    """The name was reopened or closed, its lease expired, or the daemon restarted. The message says which."""

    reason = "stale-handle"


class NoSequence(Refused):
    """There is no such sequence."""

    reason = "no-sequence"


class SequenceExists(Refused):
    """A fork's target is in use."""

    reason = "sequence-exists"


class BadPosition(Refused):
    """The sequence's length or page table does not allow the position."""

    reason = "bad-position"


class NoPages(Refused):
    """The cache is full: release something, and call again."""

    reason = "no-pages"


class NoSlots(Refused):
    """There are too many names, sequences, table entries, calls or queued bytes."""

    reason = "no-slots"


class Draining(Refused):
    """The daemon is stopping."""

    reason = "draining"


class Unauthenticated(Refused):
    """The daemon needs a token, and this is not it."""

    reason = "unauthenticated"


class Unreachable(AttndError, ConnectionError):
    """The daemon does not answer. Once it does, the call is safe to repeat."""


class Mismatch(AttndError, ValueError):
    """The daemons do not fit together as one cache, or do not hold the same sequences."""


class ShardLost(AttndError):
    """One of a cluster's daemons is gone, or no longer serves this client. The cause says which."""

    sequences: list[int]
    """All that needed it, in rising order."""


class EngineError(AttndError, RuntimeError):
    """The embedded engine could not start, or its backend has failed."""


class UnsupportedModel(AttndError, ValueError):
    """The model, or this call of it, needs attention that attnd does not compute."""


_MOST_NAMED = 20
_REFUSALS = {kind.reason: kind for kind in Refused.__subclasses__()}


def refusal(message: str, reason: str, address: str = "") -> Refused:
    """A reason that a newer daemon has added gets the base class."""
    error = _REFUSALS.get(reason, Refused)(message)
    error.reason, error.address = reason, address
    return error


def unreachable(cause: str, address: str) -> Unreachable:
    error = Unreachable(f"attnd at {address!r} does not answer ({cause})")
    error.address = address
    return error


def some_of(sequences: list[int]) -> str:
    more = f" and {len(sequences) - _MOST_NAMED} more" if len(sequences) > _MOST_NAMED else ""
    return f"{sequences[:_MOST_NAMED]}{more}"
