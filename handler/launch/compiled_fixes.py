"""Keeps the classes that TorchServe compiles from our fixes, which saves seconds at the next start."""

import hashlib
import os
import shutil
from collections.abc import MutableMapping
from pathlib import Path
from xml.etree import ElementTree

import ts

from radixserve.handler.launch.archive import PACKAGE_FILES
from radixserve.handler.launch.java import find_java


def prepare_fixes(folder: Path, environment: MutableMapping[str, str]) -> Path:
    """Returns the log configuration for a TorchServe that starts in `folder`, which heads its class path."""
    log_config, saved = PACKAGE_FILES / "log4j2.xml", _cache_folder(environment)
    if not os.access(saved, os.R_OK):
        environment["RADIXSERVE_SAVE_FIXES"] = str(saved)  # for install.groovy
        return log_config
    shutil.copytree(saved / "org", folder / "org")
    without_script = ElementTree.parse(log_config)
    for appenders in without_script.iter("Appenders"):
        for script in appenders.findall("ScriptAppenderSelector"):
            appenders.remove(script)
    without_script.write(folder / log_config.name)
    return folder / log_config.name


def _cache_folder(environment: MutableMapping[str, str]) -> Path:
    digest = hashlib.sha256(f"{ts.__version__} {os.path.realpath(find_java(environment) or '')}".encode())
    for source in sorted(PACKAGE_FILES.glob("fixes/*.groovy")):
        digest.update(source.read_bytes())
    caches = environment.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111, as Path's raises
    return Path(caches, "radixserve", "torchserve-fixes", digest.hexdigest()[:16]).absolute()
