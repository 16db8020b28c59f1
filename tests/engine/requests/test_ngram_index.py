from hypothesis import given
from hypothesis import strategies as st

from radixserve.engine.requests.ngram_index import NGRAM_SIZES, NgramIndex

texts = st.lists(st.sampled_from([0, 1, 150_000]), max_size=40)


@given(texts, texts, st.sampled_from([1, 2]))
def test_it_finds_what_a_naive_search_does(text, context, min_size):
    matches = (
        (size, text[end : end + 3])
        for size in NGRAM_SIZES
        if min_size <= size <= len(context)
        for end in reversed(range(size, len(text)))
        if text[end - size : end] == context[-size:]
    )
    assert NgramIndex(text, min_size).find(context, 3) == next(matches, (0, []))
