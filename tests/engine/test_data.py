import pytest
from hypothesis import given
from hypothesis import strategies as st

from radixserve.engine.data import TextData, TokenData, split_data


def flatten(pieces):
    return [token_id for piece in pieces for token_id in piece.token_ids]


@given(st.lists(st.lists(st.integers(0, 99), max_size=4).map(TokenData), max_size=4))
def test_every_cut_keeps_the_order(pieces):
    tokens = flatten(pieces)
    for position in range(len(tokens) + 1):
        left, right = split_data(pieces, position)
        assert (flatten(left), flatten(right)) == (tokens[:position], tokens[position:])
    for position in (-1, len(tokens) + 1):
        with pytest.raises(ValueError, match="position must be"):
            split_data(pieces, position)


def test_text_must_be_tokenized_first():
    with pytest.raises(ValueError, match="tokenize"):
        split_data([TextData("hello")], 0)
