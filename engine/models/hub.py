"""Models and drafters that are named by a hub id and not by a folder."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from radixserve.engine.types.errors import StartupError

_PARALLEL_DOWNLOADS = 8


def local_folder(name: str, revision: str | None = None) -> Path | None:
    """None for what may be a hub id."""
    if not Path(name).expanduser().is_dir():
        if name.startswith(("/", ".", "~")):
            raise StartupError(f"model {name!r}: no such folder")
        return None
    if revision:
        raise StartupError(f"setting revision: applies to a hub id, and {name!r} is a folder")
    return Path(name).expanduser().resolve()


def cached_folder(name: str, revision: str | None = None) -> Path | None:
    """What has been downloaded before, which may be only part of the model."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # it is no hub id
        if isinstance(config := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Path(config).parent
    return None


def is_cached(name: str, file: str, revision: str | None) -> bool:
    """Whether the local cache has a file, or knows that the model has none."""
    from huggingface_hub import try_to_load_from_cache

    return try_to_load_from_cache(name, file, revision=revision) is not None


def lacks(name: str, file: str, revision: str | None) -> bool:
    """Whether the model is on the hub, and has no such file."""
    from huggingface_hub import HfApi, errors

    try:
        return is_cached(name, file, revision) or not HfApi().hf_hub_download(name, file, revision=revision)
    except Exception as error:  # any other comes again, and is explained then
        return isinstance(error, errors.RemoteEntryNotFoundError)


def fetch_chosen(name: str, revision: str | None, choose: Callable[[list[str]], list[str]]) -> Path:
    """The first of the files that `choose` picks from a repository's. The local cache is asked first."""
    from huggingface_hub import HfApi

    api = HfApi()
    with suppress(Exception):  # the hub's errors share no base class
        folder = Path(api.snapshot_download(name, revision=revision, local_files_only=True))
        chosen = [
            folder / each for each in choose([str(path.relative_to(folder)) for path in folder.rglob("*")])
        ]
        if all(map(Path.exists, chosen)):
            return chosen[0]
    try:
        files = choose(api.list_repo_files(name, revision=revision))
        paths = [api.hf_hub_download(name, file, revision=revision) for file in files]
        return Path(paths[0])
    except StartupError:
        raise
    except Exception as error:
        raise _explain(error, name, revision, "GGUF file") from error


class Repository:
    """One commit on the hub, whose config.json is downloaded at once."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        from huggingface_hub import HfApi

        self._name, self._api = name, HfApi()
        try:
            self.folder = Path(self._api.hf_hub_download(name, "config.json", revision=revision)).parent
        except Exception as error:  # the hub's errors share no base class
            raise _explain(error, name, revision) from error
        self._commit = self.folder.name
        self._listing: list[str] | None = None
        with suppress(Exception):  # some mirrors serve only files
            self._listing = self._api.list_repo_files(name, revision=self._commit)

    def fetch(self, names: Iterable[str], patterns: Iterable[str] = ()) -> None:
        """Those of `names` that exist, and the top-level files that match, if the hub lists them."""
        wanted = set(names)
        if self._listing is not None:
            wanted &= set(self._listing)
            wanted |= {
                n for pattern in patterns for n in self._listing if "/" not in n and fnmatch(n, pattern)
            }
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as threads:
            list(threads.map(self._download, sorted(wanted)))

    def look_for(self, file: str) -> None:
        """Download a file, or leave word in the local cache that there is none."""
        try:
            self._api.hf_hub_download(self._name, file, revision=self._commit)
        except Exception as error:
            if _status(error) != 404:
                raise _explain(error, self._name, self._commit, file) from error

    def _download(self, file: str) -> None:
        try:
            self._api.hf_hub_download(self._name, file, revision=self._commit)
        except Exception as error:
            if self._listing is not None or _status(error) != 404:
                raise _explain(error, self._name, self._commit, file) from error


def _status(error: BaseException) -> int | None:
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), None)


def _explain(error: Exception, name: str, revision: str | None, file: str = "config.json") -> StartupError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        reason = "is gated: accept its terms on the hub, and set HF_TOKEN to a token of that account"
    elif isinstance(error, errors.RevisionNotFoundError):
        reason = f"has no revision {revision!r} on the hub"
    elif isinstance(error, errors.RemoteEntryNotFoundError):
        reason = f"has no {file} on the hub"
    elif isinstance(error, errors.HFValidationError) or _status(error) in (401, 403, 404):
        reason = "is neither a folder nor on the hub: check its spelling, and if it is private, set HF_TOKEN"
    else:
        cause = str(error.__cause__ or error).strip().partition("\n")[0] or repr(error)
        reason = f"is not a folder, and its {file} can't be downloaded: {cause}"
    return StartupError(f"model {name!r} {reason}")
