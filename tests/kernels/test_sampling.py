import pytest
import torch

from radixserve.kernels.testing import reference
from radixserve.kernels.testing.synthetic import indices, sampling_state

DRAWS = 2000
FILTERS = [
    {},
    {"temperature": 0.5},
    {"temperature": 3.0},
    {"top_k": 5},
    {"top_k": 1000},
    {"top_p": 0.7},
    {"min_p": 0.2},
    {"top_k": 6, "top_p": 0.7},
    {"temperature": 1.7, "top_k": 12, "top_p": 0.9, "min_p": 0.3},
]


def sample(backend, logits, settings, slots, positions):
    device = backend.device
    state = sampling_state(settings, device)
    tokens = backend.sample(logits.to(device), state, indices(slots, device), indices(positions, device))
    assert (tokens.dtype, tokens.shape) == (torch.int32, (len(logits),))
    return tokens.cpu().long()


def draw(backend, row, count, **settings):
    """Draws from one row of logits at successive positions."""
    return sample(backend, row.repeat(count, 1), [settings], [0] * count, range(count))


def assert_drawn_from(tokens, probabilities):
    counts, expected = tokens.bincount(minlength=len(probabilities)), probabilities * len(tokens)
    assert not counts[expected == 0].any()
    # Pearson's test, with the rare tokens pooled.
    common = expected >= 10
    counts = torch.cat([counts[common], counts[~common].sum()[None]])
    expected = torch.cat([expected[common], expected[~common].sum()[None]])
    statistic = ((counts - expected).square() / expected.clamp(min=1)).sum()
    assert torch.special.gammaincc(common.sum().double() / 2, statistic / 2) > 1e-5


@pytest.mark.parametrize("settings", FILTERS, ids=str)
@pytest.mark.slow_in_interpreter(but=["'top_k': 6"])
def test_distribution_over_positions(backend, settings):
    row = torch.randn(29) * 1.2
    row[[3, 20]] = -torch.inf
    tokens = draw(backend, row, DRAWS, seed=7, **settings)
    assert_drawn_from(tokens, reference.sampling_distribution(row, **settings))


def test_distribution_over_seeds(backend):
    row = torch.randn(29)
    # Half the seeds differ only in their upper 32 bits, and some are negative.
    settings = [{"seed": (index - DRAWS // 2) << (32 * (index % 2))} for index in range(DRAWS)]
    tokens = sample(backend, row.repeat(DRAWS, 1), settings, range(DRAWS), [5] * DRAWS)
    assert_drawn_from(tokens, reference.sampling_distribution(row))


def test_neighbouring_seeds_and_positions_are_independent(backend):
    first, second = (draw(backend, torch.zeros(4), DRAWS, seed=seed) for seed in (1, 2))
    for one, other in [(first, second), (first[1:], second[:-1]), (first[::2], first[1::2])]:
        assert_drawn_from(one * 4 + other, torch.full((16,), 1 / 16))


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_k": 1}, {1, 5}),
        ({"top_k": 3}, {0, 1, 3, 5}),
        ({"top_p": 0.0}, {1, 5}),
        ({"top_p": 0.6}, {0, 1, 3, 5}),
        ({"min_p": 1.0}, {1, 5}),
        ({"temperature": 1e-5}, {1, 5}),
        ({"temperature": 0.0, "top_k": 3}, {1}),
        ({"temperature": 1e30}, {0, 1, 2, 3, 5}),
    ],
    ids=str,
)
def test_ties_are_kept(backend, settings, kept):
    row = torch.tensor([0.0, 0.5, -0.5, -0.0, -torch.inf, 0.5])
    assert set(reference.sampling_distribution(row, **settings).nonzero().flatten().tolist()) == kept
    assert set(draw(backend, row, 200, **settings).tolist()) == kept


@pytest.mark.parametrize("offset", [-100.0, 0.0, 100.0])
def test_top_k_separates_adjacent_floats(backend, offset):
    row = torch.full((6,), offset + 1.5)
    for index in range(1, 6):
        row[index] = row[index - 1].nextafter(torch.tensor(torch.inf))
    assert set(draw(backend, row, 100, top_k=2).tolist()) == {4, 5}


def test_filters_on_a_large_vocabulary(backend):
    """The noise doesn't depend on the filters, so filtering equals removing the other tokens beforehand."""
    settings = [{"temperature": 0.0}, {"top_k": 900}, {"top_p": 0.3}, {"min_p": 0.05}, FILTERS[-1]]
    logits, rows = torch.randn(len(settings), 20_011) * 2, range(len(settings))
    logits[0, [9000, 20_010]] = 50.0
    kept = torch.stack([reference.sampling_distribution(logits[row], **settings[row]) > 0 for row in rows])
    unfiltered = [{"temperature": entry.get("temperature", 1.0)} for entry in settings]

    tokens = sample(backend, logits, settings, rows, rows)

    assert tokens[0] == 9000
    assert torch.equal(tokens, sample(backend, logits.masked_fill(~kept, -torch.inf), unfiltered, rows, rows))


@pytest.mark.parametrize("settings", [{"temperature": 0.0}, {}, FILTERS[-1]], ids=str)
def test_rows_without_a_distribution(backend, settings):
    logits = torch.randn(5, 37)
    logits[0], logits[1], logits[2, ::2], logits[3, 4] = torch.nan, -torch.inf, torch.nan, torch.inf
    logits[4, :36] = -torch.inf
    tokens = sample(backend, logits.repeat(8, 1), [settings], [0] * 40, range(40))
    assert ((tokens >= 0) & (tokens < 37)).all()
    assert (tokens[4::5] == 36).all()


def test_a_draw_depends_only_on_its_seed_and_position(backend):
    settings = [
        entry | {"seed": 2**62 + index} for index, entry in enumerate([*FILTERS, {"temperature": 0.0}])
    ]
    logits, rows = torch.randn(len(settings), 300), range(len(settings))
    together = sample(backend, logits, settings[::-1], rows[::-1], [100 + row for row in rows])
    alone = [sample(backend, logits[row : row + 1], [settings[row]], [0], [100 + row]) for row in rows]
    assert torch.equal(together, torch.cat(alone))


def test_logits_are_left_intact(backend):
    logits = torch.randn(2, 50, device=backend.device)
    before = logits.clone()
    sample(backend, logits, [FILTERS[-1]], [0, 0], [1, 2])
    assert torch.equal(logits, before)


def test_no_rows(backend):
    assert sample(backend, torch.empty(0, 50), [{}], [], []).tolist() == []
