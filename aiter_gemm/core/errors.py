"""What the package raises and warns."""


class InputError(ValueError):
    """A file or a setting is wrong, and the message says where and why."""


class TableWarning(UserWarning):
    """A table or a row was passed over. The answer is still right, but it may come more slowly."""


class PatchWarning(UserWarning):
    """Some layers of a model are not routed through the dispatcher."""


class Declined(Exception):
    """A back end cannot serve this call with this solution."""


class NotDuringCapture(Declined):
    """A back end could serve this call, but must first start up outside graph capture."""


class BelowMinM(Declined):
    """The row is slower than torch at this M. That is no fault, and deserves no warning."""


class CannotFuse(Declined):
    """The kernel cannot apply this activation or residual itself. That deserves no warning either."""


class Stale(Declined):
    """The solution belongs to another build of its library."""


class NotBuilt(Declined):
    """Triton could not make a kernel that it should have. The back end has warned of that."""


class Unavailable(Declined):
    """A back end can serve nothing on this device: its library is missing, or has failed its self-test."""


def cause_of(error: BaseException) -> str:
    """In one line. A compiler puts the cause last, after the source that it quotes."""
    while not isinstance(error, Declined) and error.__cause__ is not None:
        error = error.__cause__
    last = (str(error).strip().splitlines() or [""])[-1].strip()
    return last if isinstance(error, Declined) else f"{type(error).__name__}: {last}".rstrip(": ")
