"""Replicas on a Ray cluster that is already running."""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import pytest

from radixserve.engine.distributed.replicas.runtime import LOCAL_ENVIRONMENT
from tests.engine.helpers import random_prompt
from tests.handler.replica_tools import LONG_REPLY, complete, replicas, stream_through_loss
from tests.handler.servers import ROOT, serving


@contextmanager
def two_ray_nodes(environment):
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,  # short enough for Ray's sockets
        subprocess.Popen(
            [sys.executable, "-m", "tests.handler.ray_nodes"],
            cwd=ROOT,
            env=environment | {"RAY_TMPDIR": folder},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as nodes,
    ):
        yield nodes.stdout.readline().strip(), nodes


@pytest.mark.slow
def test_sharded_replicas_on_two_nodes_outlive_one_of_them(tiny_model, tmp_path):
    environment = os.environ | {
        **LOCAL_ENVIRONMENT,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    prompt = random_prompt(100, seed=61)
    with two_ray_nodes(environment) as (address, nodes):

        def remove_node(replica):
            print(replica["node"], file=nodes.stdin, flush=True)
            assert nodes.stdout.readline() == "removed\n"

        settings = [f"ray_address={address}", "replicas=2", "tensor_parallel=2", "kv_cache_tokens=2048"]
        with serving(tiny_model, tmp_path, *(f"--set={s}" for s in settings), env=environment) as server:
            assert len({replica["node"] for replica in replicas(server).values()}) == 2
            with server.client() as client:
                undisturbed = complete(client, prompt, **LONG_REPLY).choices[0].text
            text, victim = stream_through_loss(server, prompt, remove_node)
            assert text == undisturbed
            assert replicas(server)[victim["name"]]["restarts"] == 1
