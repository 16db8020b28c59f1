"""Which tenant a request comes from, and what it may see of the others."""

import hashlib
from collections.abc import Mapping
from typing import Any

from radixserve.handler.api.core.errors import ApiError

# The other figures count tokens, and would give away the exact lengths of other tenants' prompts.
_SHARED_STATS = ("running", "waiting", "preemptions", "kv", "weight_bytes")


class Access:
    """Without keys, every request is let in, as the tenant with the empty name."""

    def __init__(self, tenants_by_key: Mapping[str, str]) -> None:
        # Looked up by digest, so that the time taken doesn't depend on how much of a key is right.
        self._tenants = {_digest(key): tenant for key, tenant in tenants_by_key.items()}
        self.num_tenants = len(set(tenants_by_key.values())) or 1

    def identify(self, authorization: str) -> str:
        if not self._tenants:
            return ""
        scheme, _, key = authorization.strip().partition(" ")
        if scheme.lower() != "bearer":
            message = "no API key was given: send the header 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        elif tenant := self._tenants.get(_digest(key.strip())):
            return tenant
        else:
            message = "the API key is not one of this server's"
        raise ApiError(401, message, code="invalid_api_key")

    def visible_stats(self, stats: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value for name, value in stats.items() if self.num_tenants == 1 or name in _SHARED_STATS
        }


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
