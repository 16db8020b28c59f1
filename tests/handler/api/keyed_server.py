"""One real server with API keys, a tiny model and a short queue, for the test modules that need it."""

import os
import signal
from contextlib import ExitStack
from dataclasses import replace

import psutil
import pytest

from tests.handler.servers import serving
from tests.tiny_models import save_tiny_model

KEYS = {tenant: f"sk-secret-of-{tenant}-0123456789" for tenant in ("alice", "bob", "carol")}
TENANTS = {key: tenant for tenant, key in KEYS.items()}
ENDLESS = {"prompt": "a", "max_tokens": 60_000, "ignore_eos": True, "stream": True}
_SETTINGS = ("max_running=8", "queue.size=8", "kv_cache_tokens=65536", "max_reply_bytes=50000000")
_SERVER = pytest.StashKey()
# Python runs this at the start of the worker, among other processes.
_SABOTAGE = """
import signal, sys, threading

def fail(*_):
    raise sys.modules["radixserve.engine.types.errors"].EngineFailure("sabotage")

def sabotage(*_):
    threading.Thread(target=threading.Event().wait).start()  # it would hang an orderly exit
    sys.modules["radixserve.engine.core.engine"].Engine.step = fail

signal.signal(signal.SIGUSR2, sabotage)
"""


@pytest.fixture
def keyed(request, tmp_path_factory):
    """As alice. Each module that imports a session fixture would get a server of its own, hence the stash."""
    if _SERVER not in request.config.stash:
        folder = tmp_path_factory.mktemp("keyed")
        model = save_tiny_model(folder / "tiny", max_position_embeddings=65536)
        (folder / "sitecustomize.py").write_text(_SABOTAGE)
        (folder / "keys").write_text(f"alice:{KEYS['alice']}\nbob:{KEYS['bob']}\n")
        options = [f"--set={setting}" for setting in (*_SETTINGS, f"api_keys_file={folder / 'keys'}")]
        env = {**os.environ, "PYTHONPATH": str(folder), "RADIXSERVE_API_KEYS": f"carol:{KEYS['carol']}"}
        stack = ExitStack()
        request.config.add_cleanup(stack.close)
        request.config.stash[_SERVER] = stack.enter_context(serving(model, folder, *options, env=env))
    return as_tenant(request.config.stash[_SERVER], "alice")


def as_tenant(server, tenant):
    return replace(server, key=KEYS[tenant])


def worker_of(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    (worker,) = [child for child in children if "model_service_worker" in " ".join(child.cmdline())]
    return worker


def break_engine(server):
    worker_of(server).send_signal(signal.SIGUSR2)
