"""The error that starting a worker can raise."""


class EngineError(RuntimeError):
    """An engine did not start or cannot be used. The message names the cause, for an operator."""
