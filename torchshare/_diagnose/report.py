"""`check()`, and finding where in an object the error of a failed send arose."""

from typing import NamedTuple

from .._config import options
from .._pickling.by_value import ByValue
from .._pickling.message import Message
from .._pickling.trial import Trial
from ..errors import TorchShareError
from .remedies import add_path, has_path, remedy_for, sentence
from .walk import Location, Walk

_MAX_STEPS_AFTER_FAILURE = 200_000
_IMPORT_IT = "Or move the definition to a module that the new process can import."


class Problem(NamedTuple):
    path: str
    cause: str
    remedy: str
    dropped: bool  # a send would leave it out with a warning, rather than fail

    def __str__(self) -> str:
        verdict = "would be dropped" if self.dropped and not options.strict else "cannot cross"
        return f"{self.path} {verdict}: {sentence(self.cause)} {self.remedy}".rstrip()


class Report:
    """What `check` found. `ok` is true if everything would arrive, and `str(report)` lists the problems."""

    def __init__(self, problems: list[Problem]) -> None:
        self._problems = problems

    @property
    def ok(self) -> bool:
        return not self._problems

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(map(str, self._problems)) or "ok: everything can cross"


def check(obj: object) -> Report:
    """Find everything in `obj` that cannot go to another process, or would be dropped. Moves nothing."""
    message = Message()
    problems = [_problem(*finding) for finding in Walk(message, optional=True).findings(obj)]
    if not any(not problem.dropped for problem in problems):
        # Some faults, such as too deep a nesting, show only when the whole object is pickled.
        error = Trial(message, message.rules).failure_of(obj)
        if error is not None:
            problems.append(_problem(Location(obj, None, "message", False), error))
    return Report(problems)


def find_and_add_path(error: Exception, obj: object, message: Message, root: str) -> None:
    if has_path(error):
        return
    for path, part in message.rules.parts_sent():
        if repr(Trial(message, ByValue()).failure_of(part)) == repr(error):
            remedy = remedy_for(part, error, by_value=True)
            return add_path(error, path, f"{remedy} {_IMPORT_IT}".lstrip())
    walk = Walk(message, optional=False, steps=_MAX_STEPS_AFTER_FAILURE)
    text = str(error)
    locations = (
        location
        for location, found in walk.findings(obj, root)
        if (type(found), str(found)) == (type(error), text)
    )
    location = next(locations, None)
    if location is not None and location.parent is not None:
        add_path(error, location.path(), _remedy(location, error))


def _problem(location: Location, error: Exception, remedy: str | None = None) -> Problem:
    cause = str(error) if isinstance(error, TorchShareError) else f"{type(error).__name__}: {error}"
    return Problem(location.path(), cause, remedy or _remedy(location, error), location.optional)


def _remedy(location: Location, error: Exception) -> str:
    return remedy_for(location.obj, error, by_value=location.by_value)
