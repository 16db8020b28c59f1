"""Whether the front end has the fixes that our log4j2.xml installs, and what a worker does if it hasn't."""

import fcntl
import logging
import os
from pathlib import Path

from radixserve.engine.types.errors import StartupError

logger = logging.getLogger(__name__)

_REMEDY = "start TorchServe 0.12.0 with --log-config and radixserve's log4j2.xml, in its own folder"


def has_fixes() -> bool:
    return "RADIXSERVE_FRONT_END_FIXES" in os.environ


def check_front_end(model_dir: Path) -> None:
    if has_fixes() or os.environ.get("LOCAL_RANK", "0") != "0":
        return
    # TorchServe makes a folder for each registration, and links a model that isn't packed into it.
    own_folder = model_dir.parent if model_dir.is_symlink() else model_dir
    try:
        fcntl.flock(os.open(own_folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)  # until the process ends
    except BlockingIOError:
        raise StartupError(
            "this model has a worker already, and a second would freeze its replies. Scale it back to one, "
            f"and use the `replicas` setting, or {_REMEDY}"
        ) from None
    logger.warning(
        "TorchServe runs without radixserve's fixes, so gRPC can't stream, and large bodies, stuck readers, "
        "customized=true or unregistering can hang clients: %s",
        _REMEDY,
    )
