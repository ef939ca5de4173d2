"""How the server says no."""

from jengine.errors import JengineError


class Refusal(JengineError):
    """Tinker's SDK sends a request again after 408, 409, 429 and 5xx, so a lasting mistake needs another status."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, JengineError) else f"{type(error).__name__}: {error}"
