"""The file behind a chat request's `image_url`."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from http.client import HTTPException
from urllib.parse import SplitResult, urljoin, urlsplit

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from radixserve.engine.text.image_files import read_data_url
from radixserve.engine.types.errors import RequestError
from radixserve.handler.client import root_cause

MAX_IMAGE_BYTES = 20 * 2**20
MAX_FETCH_SECONDS = 10.0
_MAX_REDIRECTS = 3
_REDIRECTS = (301, 302, 303, 307, 308)
_DEFAULT_PORTS = {"http": 80, "https": 443}
_HEADERS = {"Accept": "image/jpeg, image/png, image/webp, image/gif", "User-Agent": "radixserve"}


def load_image_url(url: str, allowed_hosts: Sequence[str]) -> bytes:
    """Read a data URL, or fetch from a listed `host` (on any port) or `host:port`. May block for seconds."""
    content = read_data_url(url) if url[:5].lower() == "data:" else _fetch(url, allowed_hosts)
    if len(content) > MAX_IMAGE_BYTES:
        raise RequestError("messages", f"an image is larger than {MAX_IMAGE_BYTES:,} bytes")
    return content


def _fetch(url: str, allowed_hosts: Sequence[str]) -> bytes:
    deadline = time.monotonic() + MAX_FETCH_SECONDS
    try:
        for _ in range(1 + _MAX_REDIRECTS):
            with _get(_checked(url, allowed_hosts), deadline) as response:
                if response.status == HTTPStatus.OK:
                    return response.read(MAX_IMAGE_BYTES + 1)
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    raise RequestError("messages", f"an image's host answered with status {response.status}")
                url = urljoin(url, response.headers["Location"])
    except RequestError:
        raise
    except (OSError, HTTPException, urllib3.exceptions.HTTPError) as error:
        # Only its kind: the text may quote whatever a service that isn't HTTP has said.
        problem = f"can't be fetched: {type(root_cause(error)).__name__}"
        if time.monotonic() >= deadline:
            problem = f"took more than {MAX_FETCH_SECONDS:g} s to fetch"
        raise RequestError("messages", f"an image {problem}") from error
    except ValueError as error:
        raise RequestError("messages", "an image's URL is malformed") from error
    raise RequestError("messages", f"an image's URL redirects more than {_MAX_REDIRECTS} times")


def _checked(url: str, allowed_hosts: Sequence[str]) -> SplitResult:
    parts = urlsplit(url)
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or "@" in parts.netloc:
        raise RequestError("messages", "an image's URL must be a data, http or https URL, with no user name")
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    address = f"{host}:{_port(parts)}"
    if not {host, address} & {each.lower() for each in allowed_hosts}:
        advice = "send a data URL, or have the host added to the image_hosts setting"
        raise RequestError("messages", f"images can't be fetched from {address[:100]!r}: {advice}")
    return parts


def _port(parts: SplitResult) -> int:
    return parts.port or _DEFAULT_PORTS[parts.scheme]


@contextlib.contextmanager
def _get(parts: SplitResult, deadline: float) -> Iterator[urllib3.HTTPResponse]:
    """Connects to just the host that was checked, with no proxy."""
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    connection_class = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    target = urllib3.util.parse_url(parts.geturl()).request_uri
    with contextlib.closing(
        connection_class(parts.hostname or "", _port(parts), timeout=seconds)
    ) as connection:
        connection.connect()
        # A socket's timeout starts afresh with each byte, so it can't stop a host that sends them slowly.
        watchdog = threading.Timer(deadline - time.monotonic(), _interrupt, [connection.sock])
        watchdog.start()
        try:
            connection.request("GET", target, headers=_HEADERS, preload_content=False, decode_content=False)
            with connection.getresponse() as response:
                yield response
        finally:
            watchdog.cancel()
            if time.monotonic() >= deadline:  # an interrupted read may also look like the end
                raise TimeoutError


def _interrupt(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # beneath TLS, which another thread is using
