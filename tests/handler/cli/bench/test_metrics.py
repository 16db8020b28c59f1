from radixserve.handler.cli.bench.metrics import Latency, Run, measure, summarize
from radixserve.handler.cli.bench.replies import TimedReply


def test_figures_of_a_run():
    one_token_a_chunk = TimedReply(0, 8, [1, 4, 7], prompt_tokens=10, cached_tokens=0, output_tokens=3)
    four_tokens_a_chunk = TimedReply(1, 10, [6, 10], prompt_tokens=30, cached_tokens=10, output_tokens=8)
    run = measure("w", "s", 1, [one_token_a_chunk, four_tokens_a_chunk])
    assert (run.seconds, run.tokens_per_second, run.cache_hit_rate) == (10, 1.1, 0.25)
    assert run.time_to_first_token == Latency(median=1, p99=5)
    assert run.inter_token_latency == Latency(median=1, p99=3)  # four tokens at 1 s, and two at 3 s
    assert run.chunk_gap == Latency(median=3, p99=4)


def test_one_token_with_no_text():
    run = measure("w", "s", 1, [TimedReply(1, 3, prompt_tokens=5, output_tokens=1)])
    assert (run.time_to_first_token, run.inter_token_latency, run.cache_hit_rate) == (
        Latency(2, 2),
        None,
        None,
    )


def test_the_ratio_is_the_median_over_rounds_in_which_both_succeeded():
    speeds = {"ours": [10, 40, 30, 99, None], "peer": [5, 10, 30, None, 1]}
    runs = [
        Run(
            workload="w",
            server=name,
            round=index,
            requests=1,
            tokens_per_second=speed,
            errors={} if speed else {"x": 1},
        )
        for name, rounds in speeds.items()
        for index, speed in enumerate(rounds)
    ]
    ours, peer = summarize(runs)
    assert (ours.ratio, ours.tokens_per_second, ours.failed_rounds) == (None, 35, 1)
    assert (peer.ratio, peer.errors) == (2, {"x": 1})
