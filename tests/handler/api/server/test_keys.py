import pytest

from radixserve.engine.types.errors import StartupError
from radixserve.handler.api.server.keys import KEYS_VARIABLE, read_keys

FIRST, SECOND = "sk-0123456789abcdef", "c2VjcmV0IHNlY3JldA/+=="


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    lines = ["# clés, by team: see the wiki", "", f"  a : {FIRST}  # since May", "\t", f"b@x.org:{SECOND}"]
    (tmp_path / "keys").write_bytes(newline.join(lines).encode(encoding))
    assert read_keys(str(tmp_path / "keys"), {}) == {FIRST: "a", SECOND: "b@x.org"}


@pytest.mark.parametrize(
    ("tenant", "key"),
    [
        ("me@x.io", "p9Kl+nEqIw+fPmQ+"),
        ("me@x.io", "7~x_Cd_k~TTZ.u/.DuYr"),
        ("équipe", "OhsQwgRkyg~PQ+S+P6+p7_i"),
        ("研究", "3+YydYqnhndO+C+q"),
    ],
)
def test_a_key_that_looks_like_noise_is_not_taken_for_another_encoding(tmp_path, tenant, key):
    (tmp_path / "keys").write_bytes(f"{tenant}:{key}".encode())
    assert read_keys(str(tmp_path / "keys"), {}) == {key: tenant}


def test_the_file_and_the_variable_add_up_and_a_tenant_may_have_several_keys(tmp_path):
    (tmp_path / "keys").write_text(f"a:{FIRST}")
    environ = {KEYS_VARIABLE: f"a:{FIRST}, a:{SECOND},"}
    assert read_keys(str(tmp_path / "keys"), environ) == {FIRST: "a", SECOND: "a"}
    assert read_keys(None, {}) == {}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "holds no key"),
        ("# none yet\n\n", "holds no key"),
        (f"\n{FIRST}", "line 2: write TENANT:KEY"),
        (f":{FIRST}", "line 1: a tenant's name"),
        (f"two words:{FIRST}", "line 1: a tenant's name"),
        (f"{FIRST}:alice", "line 1: a key is at least 16"),
        (f"a:{FIRST} b:{SECOND}", "line 1: a key is"),
        (f"a:{FIRST},b:{FIRST}", "line 1, entry 2: another tenant"),
    ],
)
def test_a_mistake_stops_the_start_and_is_named_without_the_key(tmp_path, text, words):
    (tmp_path / "keys").write_text(text)
    for arguments in [(str(tmp_path / "keys"), {}), (None, {KEYS_VARIABLE: text})]:
        with pytest.raises(StartupError, match=words) as caught:
            read_keys(*arguments)
        assert FIRST not in str(caught.value)


@pytest.mark.parametrize("path", ["", "/nonexistent/keys"])
def test_a_missing_file_stops_the_start(path):
    with pytest.raises(StartupError, match="can't read api_keys_file"):
        read_keys(path, {})
