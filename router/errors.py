"""Errors that a client is told about."""


class ApiError(Exception):
    """A request's failure, which a dialect puts in its own shape. The message is safe to send."""

    # Set as the error is sent.
    request_id: str | None = None

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        field: str | None = None,
        retry_after_s: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.field = field
        self.retry_after_s = retry_after_s
