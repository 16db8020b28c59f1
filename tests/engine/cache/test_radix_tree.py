import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from radixserve.engine import PagedRadixTree
from radixserve.engine.cache.radix_tree import PAGE_TOKENS

# Long runs of few tokens, so that sequences share prefixes that end anywhere in a page.
runs = st.lists(st.tuples(st.sampled_from([0, 1, 2**40]), st.sampled_from([1, 2, 63, 64, 65])), max_size=4)
token_lists = runs.map(lambda pairs: [token for token, count in pairs for _ in range(count)])


def common_length(a, b):
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class TreeAgainstDict(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.tree, self.model, self.next_id, self.pool_pages = PagedRadixTree(), {}, 2**40, 0

    def pick(self, data):
        return data.draw(st.sampled_from(sorted(self.model)))

    def new_id(self):
        self.next_id += 2**32  # equal in their low 32 bits
        return self.next_id

    @rule()
    def add(self):
        seq_id = self.new_id()
        self.tree.add(seq_id)
        self.model[seq_id] = []

    @precondition(lambda self: self.model)
    @rule(data=st.data(), tokens=token_lists)
    def extend(self, data, tokens):
        seq_id = self.pick(data)
        self.tree.extend(seq_id, tokens)
        self.model[seq_id] = self.model[seq_id] + tokens

    @precondition(lambda self: self.model)
    @rule(data=st.data())
    def fork(self, data):
        parent, seq_id = self.pick(data), self.new_id()
        offset = data.draw(st.integers(-1, len(self.model[parent]) + 1))
        if 1 <= offset <= len(self.model[parent]):
            self.tree.fork(seq_id, parent, offset)
            self.model[seq_id] = self.model[parent][:offset]
        else:
            with pytest.raises(ValueError, match="forked_offset"):
                self.tree.fork(seq_id, parent, offset)

    @precondition(lambda self: self.model)
    @rule(data=st.data())
    def rollback(self, data):
        seq_id = self.pick(data)
        length = len(self.model[seq_id])
        count = data.draw(st.integers(-1, length + 1))
        if 0 <= count <= length:
            self.tree.rollback(seq_id, count)
            self.model[seq_id] = self.model[seq_id][: length - count]
        else:
            with pytest.raises(ValueError, match="num_tokens"):
                self.tree.rollback(seq_id, count)

    @precondition(lambda self: self.model)
    @rule(data=st.data())
    def remove(self, data):
        seq_id = self.pick(data)
        self.tree.remove(seq_id)
        del self.model[seq_id]

    @rule(tokens=token_lists)
    def match(self, tokens):
        lengths = {seq_id: common_length(tokens, stored) for seq_id, stored in self.model.items()}
        longest = max(lengths.values(), default=0)
        length, seq_ids = self.tree.match(tokens)
        assert length == longest
        assert sorted(seq_ids) == sorted(i for i in lengths if longest and lengths[i] == longest)

    @invariant()
    def holds_each_prefix_once_and_loses_no_page(self):
        for seq_id, tokens in self.model.items():
            assert self.tree.get(seq_id) == tokens
            assert self.tree.get_length(seq_id) == len(tokens)
        pages = list(self.tree._root.children.values())
        for page in pages:
            assert 0 < len(page.tokens) <= PAGE_TOKENS
            pages += page.children.values()
        ordered = [[], *sorted(self.model.values())]
        distinct = sum(len(b) - common_length(a, b) for a, b in zip(ordered, ordered[1:], strict=False))  # noqa: RUF007
        assert sum(len(page.tokens) for page in pages) == distinct
        pool_pages = len(pages) + self.tree.free_capacity() // PAGE_TOKENS
        assert pool_pages >= self.pool_pages
        self.pool_pages = pool_pages


TestTreeAgainstDict = TreeAgainstDict.TestCase
TestTreeAgainstDict.settings = settings(max_examples=120, stateful_step_count=40, deadline=None)


def test_unknown_and_duplicate_ids_raise_and_change_nothing():
    tree = PagedRadixTree()
    tree.add(1)
    tree.extend(1, [5, 6])
    for call in (tree.get, tree.get_length, tree.remove):
        with pytest.raises(KeyError, match="unknown sequence 2"):
            call(2)
    for call in (lambda: tree.extend(2, [1]), lambda: tree.rollback(2, 0), lambda: tree.fork(3, 2, 1)):
        with pytest.raises(KeyError):
            call()
    for call in (lambda: tree.add(1), lambda: tree.fork(1, 1, 1)):
        with pytest.raises(ValueError, match="already exists"):
            call()
    assert tree.match([5, 6, 7]) == (2, [1])


def test_tokens_added_one_by_one_fill_whole_pages_that_return_to_the_pool():
    tree = PagedRadixTree()
    tree.add("a")
    for token in range(100 * PAGE_TOKENS):
        tree.extend("a", [token])
    tree.remove("a")
    assert 100 * PAGE_TOKENS <= tree.free_capacity() <= 101 * PAGE_TOKENS
    assert tree.match([0]) == (0, [])
