"""The worker's output, which TorchServe logs line by line at the level INFO."""

import logging


class _LevelFormatter(logging.Formatter):
    """log4j2.xml turns the prefix into the line's level. Metrics, which are at INFO, must have none."""

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if record.levelno < logging.WARNING:
            return text
        level = "WARN" if record.levelno < logging.ERROR else "ERROR"
        return "\n".join(f"{level}: {line}" for line in text.splitlines())


def configure_logging() -> None:
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_LevelFormatter())
        handler.addFilter(_is_worth_logging)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """TorchServe writes these two lines on every call, and each wakes a thread of its front end."""
    return not record.getMessage().startswith(("Backend received inference", "[METRICS]PredictionTime"))
