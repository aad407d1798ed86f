"""Errors that the command line reports in one line, with no traceback."""


class InputError(ValueError):
    """A file, model or setting cannot be used. The message names the cause."""


class DivergenceError(ArithmeticError):
    """Weights, gradients or rewards have stopped being finite."""


class ServiceError(OSError):
    """A rollout or retrieval server, or another host, has failed. Nothing that it returned is used."""


class Unavailable(ServiceError):
    """Waiting may mend this failure. The server may have said for how many seconds."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class Refused(ServiceError, InputError):
    """A server will not take a request, so trying again is of no use."""
