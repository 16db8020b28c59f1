"""The engine's errors. Their messages are written to be shown as they are."""


class StartupError(ValueError):
    """A setting or a model that the engine can't start with."""


class RequestError(ValueError):
    """A request that the engine refuses, and the field that is at fault."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(field, message)
        self.field = field
        self.message = message

    def __str__(self) -> str:
        return f"{self.field}: {self.message}"


class EngineFailure(RuntimeError):
    """The engine can't go on. Its process should exit, so that another is started."""
