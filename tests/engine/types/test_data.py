import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radixserve.engine.types.data import ImageData, ImageFile, TextData, TokenData, split_data


def flatten(pieces):
    return [token_id for piece in pieces for token_id in piece.token_ids]


@settings(deadline=None)
@given(st.lists(st.lists(st.integers(0, 99), max_size=4).map(TokenData), max_size=4))
def test_every_cut_keeps_the_order(pieces):
    tokens = flatten(pieces)
    for position in range(len(tokens) + 1):
        left, right = split_data(pieces, position)
        assert (flatten(left), flatten(right)) == (tokens[:position], tokens[position:])
    for position in (-1, len(tokens) + 1):
        with pytest.raises(ValueError, match="position must be"):
            split_data(pieces, position)


def test_a_cut_may_touch_an_image_but_not_enter_it():
    before, image, after = TokenData([1, 2]), ImageData(ImageFile(b""), [9, 9, 9], digest=0), TokenData([3])
    assert split_data([before, image, after], 2) == ([before], [image, after])
    assert split_data([before, image, after], 5) == ([before, image], [after])
    for position in (3, 4):
        with pytest.raises(ValueError, match="inside an image"):
            split_data([before, image, after], position)


@pytest.mark.parametrize("piece", [TextData("hello"), ImageFile(b"")])
def test_text_and_files_must_be_tokenized_first(piece):
    with pytest.raises(ValueError, match="tokenize"):
        split_data([piece], 0)
