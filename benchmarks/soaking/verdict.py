"""Judges what a soak saw."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from .clients import Record
from .run import Kill, Observations

MIN_CALM_SECONDS = 300  # in less, caches and the JVM's heap are still filling
MAX_GROWTH = 0.05
_MAX_EXAMPLES = 5


def judge(seen: Observations, speculates: bool) -> dict[str, Any]:
    """The soak's figures, with `failures` by kind. There are none if it passed."""
    complete = [record for record in seen.records if record.ending == "complete"]
    memory = {name: _trend(sizes) for name, sizes in seen.resident_bytes.items()}
    is_memory_judged = seen.calm_seconds >= MIN_CALM_SECONDS
    usages = [record.usage for record in complete if record.usage]
    exercised = {
        "complete replies": len(complete),
        "replies over gRPC": sum(record.is_grpc for record in complete),
        "stuck readers": sum(record.ending == "stuck" for record in seen.records),
        "management calls": sum(record.ending == "managed" for record in seen.records),
        "preemptions since the last kill": seen.final_stats.get("preemptions", 0),
        "cached tokens": sum(each["prompt_tokens_details"]["cached_tokens"] for each in usages),
    }
    if speculates:
        details = (each.get("completion_tokens_details") or {} for each in usages)
        exercised["accepted draft tokens"] = sum(
            each.get("accepted_prediction_tokens", 0) for each in details
        )
    errors = [record for record in seen.records if record.ending == "error"]
    upsets = [*seen.kills, *seen.scalings]
    failures = {
        "wrong answer": [fault for record in seen.records if (fault := _find_wrong_answer(record))],
        "hang": [f"a request of {each.tenant} never ended" for each in seen.records if each.ending == "hang"],
        "unexplained error": [each.detail for each in errors if not _is_explained(each, upsets)],
        "logged fault": seen.logged_faults,
        "leak": list(_find_leaks(seen.final_stats)),
        "memory growth": [
            f"the {name} grew from {trend['middle_mb']} to {trend['last_mb']} MB"
            for name, trend in memory.items()
            if is_memory_judged and trend["last_mb"] > (1 + MAX_GROWTH) * trend["middle_mb"]
        ],
        "too gentle": [f"there were no {name}" for name, count in exercised.items() if not count],
    }
    return {
        "failures": {
            kind: {"count": len(found), "examples": found[:_MAX_EXAMPLES]}
            for kind, found in failures.items()
            if found
        },
        "endings": dict(Counter(record.ending for record in seen.records)),
        "exercised": exercised,
        "recovery_seconds": [round(kill.recovered_at - kill.at, 1) for kill in seen.kills],
        "memory": memory,
        "is_memory_judged": is_memory_judged,
        "tenants": {
            tenant: _service(tenant, complete) for tenant in sorted({each.tenant for each in complete})
        },
        "final_stats": seen.final_stats,
    }


def summarize(verdict: dict[str, Any]) -> str:
    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in counts.items())

    note = "" if verdict["is_memory_judged"] else " (too short a run to judge)"
    lines = [
        f"Requests: {listed(verdict['endings'])}",
        f"Exercised: {listed(verdict['exercised'])}",
        f"Seconds from each kill to a reply: {verdict['recovery_seconds']}",
        *(
            f"Memory of the {name}, in thirds of the calm stretch: "
            f"{each['first_mb']}, {each['middle_mb']}, {each['last_mb']} MB{note}"
            for name, each in verdict["memory"].items()
        ),
        *(
            f"Tenant {name}: {each['replies']:,} replies, in a median of {each['median_seconds']} s"
            for name, each in verdict["tenants"].items()
        ),
    ]
    for kind, found in verdict["failures"].items():
        lines += [f"FAILED, {kind} ({found['count']}):", *(f"  {example}" for example in found["examples"])]
    return "\n".join(lines if verdict["failures"] else [*lines, "Passed."])


def _find_wrong_answer(record: Record) -> str | None:
    """A choice that has finished must equal the reference, and any other must be a prefix of it."""
    if (job := record.job) is None:
        return None
    for index, text in record.texts.items():
        if index >= len(job.texts):
            return f"{job.body} has no choice {index}"
        expected, reason = job.texts[index], record.finish_reasons.get(index)
        if (
            (text, reason) != (expected, job.finish_reasons[index])
            if reason
            else not expected.startswith(text)
        ):
            return f"{job.body} gave {text!r} ({reason}) as choice {index}, not {expected!r}"
    counts = len(record.finish_reasons), (record.usage or {}).get("completion_tokens")
    if record.ending == "complete" and counts != (len(job.texts), job.completion_tokens):
        return f"{job.body} gave {counts} choices and tokens, not {len(job.texts), job.completion_tokens}"
    return None


def _is_explained(record: Record, kills: Sequence[Kill]) -> bool:
    return any(record.sent_at < kill.recovered_at and record.ended_at > kill.at for kill in kills)


def _find_leaks(stats: dict[str, Any]) -> Iterator[str]:
    if "error" in stats:
        yield f"no page count: {stats['error']}"
        return
    if stats["running"] or stats["waiting"]:
        yield f"with no client left, {stats['running']} sequences run and {stats['waiting']} wait"
    if missing := stats["kv"]["total_pages"] - stats["kv"]["free_pages"] - stats["kv"]["cached_pages"]:
        yield f"{missing} pages are neither free nor cached"


def _trend(sizes: Sequence[int]) -> dict[str, Any]:
    """The median of each third. The first is not judged, as a new worker's caches fill in it."""
    megabytes, third = [round(size / 1e6) for size in sizes], len(sizes) // 3
    first, middle, last = (round(median(megabytes[i * third : (i + 1) * third])) for i in range(3))
    return {"first_mb": first, "middle_mb": middle, "last_mb": last, "samples_mb": megabytes}


def _service(tenant: str, complete: Sequence[Record]) -> dict[str, Any]:
    seconds = [each.ended_at - each.sent_at for each in complete if each.tenant == tenant]
    return {
        "replies": len(seconds),
        "median_seconds": round(median(seconds), 1),
        "max_seconds": round(max(seconds), 1),
    }
