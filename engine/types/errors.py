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


class ContextLengthError(RequestError):
    """A prompt that doesn't fit the context."""

    @classmethod
    def of(cls, field: str, problem: str, context_length: int) -> "ContextLengthError":
        """Clients look for these words, to know that they should trim a history."""
        return cls(
            field,
            f"{problem}. This model's maximum context length is {context_length} tokens, reply included",
        )


class EngineFailure(RuntimeError):
    """The engine can't go on. Its process should exit, so that another is started."""
