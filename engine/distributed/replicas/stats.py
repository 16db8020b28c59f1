"""/stats for a whole cluster."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from radixserve.engine.core.stats import USAGE_TOTALS
from radixserve.engine.distributed.replicas.link import Link
from radixserve.engine.types.outputs import Usage

_SAME_EVERYWHERE = ("page_size", "page_bytes", "window")


class ClusterStats:
    """The sums of the replicas' latest figures. Totals outlive a replica, and count each request once."""

    def __init__(self, links: Sequence[Link]) -> None:
        self._links = links
        self._when_idle = {link.name: link.wait_until_loaded().report.stats for link in links}
        self._latest = dict(self._when_idle)
        self._of_the_dead: Counter[str] = Counter()
        self._usage = Counter(dict.fromkeys(("requests", *USAGE_TOTALS), 0))

    def update(self, link: Link, stats: dict[str, Any]) -> None:
        self._latest[link.name] = stats

    def retire(self, link: Link) -> None:
        last, self._latest[link.name] = self._latest[link.name], self._when_idle[link.name]
        self._of_the_dead.update(last["totals"], preemptions=last["preemptions"])

    def count(self, usage: Usage) -> None:
        self._usage.update({name: getattr(usage, name) for name in USAGE_TOTALS}, requests=1)

    def read(self, num_requests: int) -> dict[str, Any]:
        """Those of the `num_requests` open requests that no engine has yet count as waiting."""
        stats: dict[str, Any] = _sum(list(self._latest.values()))
        stats["waiting"] = max(stats["waiting"], num_requests - stats["running"])
        if disk := stats["tiers"].get("disk"):  # they share one folder
            for key in ("bytes", "capacity_bytes"):
                disk[key] = max(each["tiers"]["disk"][key] for each in self._latest.values())
        stats["preemptions"] += self._of_the_dead["preemptions"]
        totals = {name: value + self._of_the_dead[name] for name, value in stats["totals"].items()}
        return {**stats, "totals": totals | self._usage, "replicas": list(map(self._describe, self._links))}

    def _describe(self, link: Link) -> dict[str, Any]:
        ready, own = link.ready, self._latest[link.name]
        return {
            "name": link.name,
            "ready": ready is not None,
            "node": ready and ready.node,
            "pid": ready and ready.pid,
            "restarts": link.num_restarts,
            **{key: own[key] for key in ("running", "waiting", "totals")},
        }


def _sum(values: Sequence[Any]) -> Any:
    first = values[0]
    if isinstance(first, dict):
        return {k: first[k] if k in _SAME_EVERYWHERE else _sum([each[k] for each in values]) for k in first}
    if isinstance(first, list):
        return [_sum(column) for column in zip(*values, strict=True)]
    return any(values) if isinstance(first, bool) else sum(values)
