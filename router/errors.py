"""Errors that a client is told about."""

# A message may quote a name from the request, which can be as long as the body.
_MAX_CHARS = 4000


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
        if len(message) > _MAX_CHARS:
            message = f"{message[: _MAX_CHARS // 2]} ... {message[-_MAX_CHARS // 4 :]}"
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.field = field
        self.retry_after_s = retry_after_s
