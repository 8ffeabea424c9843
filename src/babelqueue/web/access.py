"""What an `authorize` function grants. The dashboard is closed to everything else."""

from dataclasses import KW_ONLY, dataclass

from babelqueue.exceptions import ConfigurationError


@dataclass(frozen=True)
class Access:
    """Lets a request in. `user` is the name under which its actions are logged."""

    user: str
    _: KW_ONLY
    read_only: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.user, str) or not self.user.strip():
            raise ConfigurationError(f"Access needs the user's name as text, not {self.user!r}")
        if not isinstance(self.read_only, bool):
            raise ConfigurationError(f"read_only must be True or False, not {self.read_only!r}")


def check_authorize(authorize: object) -> None:
    if not callable(authorize):
        raise ConfigurationError(
            "a mounted dashboard needs authorize=, a function that takes the request and returns "
            "Access(user) to let it in, or None to refuse it"
        )


def access_from(answer: object) -> Access | None:
    """A value that is merely true is an error, since a 401 response or a user object is too."""
    if isinstance(answer, Access):
        return answer
    if answer is None or answer is False:
        return None
    raise ConfigurationError(
        f"authorize must return Access(user), None or a response, not {type(answer).__name__}"
    )
