"""The commands, flags and entry points of release 0.1.0 are all still there. More may be added."""

import os
import pkgutil
import re
import subprocess
import tomllib

import pytest

from tests.compatibility.released import recorded
from tests.handler.servers import BIN, ROOT

COMMANDS = recorded("surface")["commands"]


def help_rows(command):
    """The row of each argument and option in the help, under each of its names."""
    env = {**os.environ, "COLUMNS": "1000", "TERMINAL_WIDTH": "1000", "PYTHONUTF8": "1"}
    text = subprocess.check_output([BIN / "radixserve", command, "--help"], env=env, encoding="utf-8")
    text = re.sub(r"\x1b\[[\d;]*m", "", text)  # typer forces colours on in some CI services
    rows = re.findall(r"^│[ *]+((\S+(?: +-[\w-]+)*).*)", text, re.MULTILINE)
    return {name: row for row, names in rows for name in names.split()}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_arguments_and_flags(command):
    rows = help_rows(command)
    for released in COMMANDS[command]:
        assert set(released["names"]) <= rows.keys()
        row = rows[released["names"][0]]
        assert all(word in row for word in released["choices"])
        assert released["default"] is None or f"[default: {released['default']}]" in row
        assert released["variable"] is None or f"[env var: {released['variable']}]" in row
    required = {name for each in COMMANDS[command] if each["required"] for name in each["names"]}
    assert {name for name, row in rows.items() if "[required]" in row} <= required


def test_the_paths_that_installs_and_archives_name_lead_to_code():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["scripts"]["radixserve"] == "radixserve.handler.cli:main"
    assert callable(pkgutil.resolve_name(project["scripts"]["radixserve"]))
    assert callable(pkgutil.resolve_name("radixserve.handler.torchserve.adapter:Handler"))
    # An archive for tensor parallelism has `rdzv-backend: radixserve`.
    assert callable(pkgutil.resolve_name(project["entry-points"]["torchrun.handlers"]["radixserve"]))
