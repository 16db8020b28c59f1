import os
import subprocess
import sys

import pytest

from radixserve.engine.runner import claims

MIB = 2**20
# It takes 40% of what the others have left of a gibibyte, and then does as it is told.
ENGINE = """
import sys, time
from radixserve.engine.runner import claims
print(flush=True)
input()
with claims.taking_turns():
    size = (2**30 - sum(claim.num_bytes for claim in claims.read_claims())) * 2 // 5
    time.sleep(0.1)
    claims.claim(sys, size)
print(size, flush=True)
pages = b"x" * int(input())
print(flush=True)
input()
"""


class Pool:
    pass


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(claims.FOLDER_VARIABLE, str(tmp_path / "claims"))
    return tmp_path / "claims"


@pytest.fixture
def start():
    started = []

    def start():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen([sys.executable, "-c", ENGINE], text=True, **pipes))
        started[-1].stdout.readline()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def tell(process, line=""):
    print(line, file=process.stdin, flush=True)


def test_engines_that_start_at_the_same_moment_see_each_other(start):
    engines = [start() for _ in range(3)]
    for engine in engines:
        tell(engine)
    shares = sorted(int(engine.stdout.readline()) / 2**30 for engine in engines)
    assert shares == pytest.approx([0.144, 0.24, 0.4])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what a process has filled")
def test_filled_pages_are_not_counted_twice_and_a_claim_lapses_with_its_process(start, folder):
    engine = start()
    tell(engine)
    size = int(engine.stdout.readline())
    tell(engine, 100 * MIB)
    engine.stdout.readline()
    assert claims.read_claims() == [(size, pytest.approx(size - 100 * MIB, abs=4 * MIB), True)]
    engine.kill()
    engine.wait()
    assert (claims.read_claims(), list(folder.iterdir())) == ([], [])


def test_a_claim_lapses_with_its_engine():
    kept, dropped = Pool(), Pool()
    dropped.itself = dropped
    claims.claim(kept, 5)
    claims.claim(dropped, 7)
    assert [claim.num_bytes for claim in claims.read_claims()] == [12]
    del dropped
    assert [claim.num_bytes for claim in claims.read_claims()] == [5]


def test_another_users_folder_is_left_alone_with_a_warning(folder, monkeypatch, caplog):
    monkeypatch.setattr(os, "getuid", lambda: folder.parent.stat().st_uid + 1)
    with claims.taking_turns():
        claims.claim(Pool, 5)
    assert (claims.read_claims(), list(folder.iterdir())) == ([], [])
    assert claims.FOLDER_VARIABLE in caplog.text
