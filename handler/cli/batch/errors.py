class BatchError(Exception):
    """Stops the whole run. The message is written to be shown as it is."""
