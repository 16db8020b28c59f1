"""The `radixserve` command: serve, gateway, archive, doctor, chat, bench and train-drafter."""

from radixserve.handler.cli.app import main

__all__ = ["main"]
