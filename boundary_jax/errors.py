"""The command line reports these errors in one line, with no traceback."""


class InputError(ValueError):
    """A file, model or setting cannot be used. The message names the cause."""


class DivergenceError(ArithmeticError):
    """Weights, gradients or rewards have stopped being finite."""


class ServiceError(OSError):
    """A rollout or retrieval server, or another host, has failed. Nothing that it returned is used."""


class Unavailable(ServiceError):
    """A retry may succeed after this failure. `retry_after` is the number of seconds that the server asked to wait."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class Refused(ServiceError, InputError):
    """A server has rejected a request, so a retry is of no use."""
