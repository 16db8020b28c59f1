"""A radix tree of token sequences, stored in fixed-size pages."""

from collections.abc import Hashable, Iterator, Sequence

PAGE_TOKENS = 64


class _Page:
    """A run of tokens that every sequence at or below it shares. Sequences end only at a page's end."""

    __slots__ = ("children", "end", "parent", "seq_ids", "tokens")

    def __init__(self) -> None:
        self.parent = self
        self.tokens: list[int] = []
        self.end = 0  # tokens from the root to this page's end
        self.children: dict[int, _Page] = {}  # by their first token
        self.seq_ids: dict[Hashable, None] = {}  # an ordered set


class PagedRadixTree:
    """Indexes token sequences by id, storing each shared prefix once.

    An unknown id raises KeyError; a duplicate id or an offset out of range raises ValueError. A call
    that raises changes nothing.
    """

    def __init__(self) -> None:
        self._root = _Page()
        self._last_pages: dict[Hashable, _Page] = {}
        self._free_pages: list[_Page] = []

    def add(self, seq_id: Hashable) -> None:
        """Start an empty sequence."""
        self._check_unused(seq_id)
        self._place(seq_id, self._root)

    def extend(self, seq_id: Hashable, tokens: Sequence[int]) -> None:
        """Append tokens, following existing branches as far as they agree."""
        start = self._last_page(seq_id)
        tokens = list(tokens)
        page, length = self._descend(start, tokens)
        page = self._split(page, length)
        for offset in range(length - start.end, len(tokens), PAGE_TOKENS):
            page = self._new_page(page, tokens[offset : offset + PAGE_TOKENS])
        self._move(seq_id, page)

    def match(self, tokens: Sequence[int]) -> tuple[int, list[Hashable]]:
        """The length of the longest stored prefix of `tokens`, and every sequence that has it."""
        length, seq_ids = self.iter_match(tokens)
        return length, list(seq_ids)

    def iter_match(self, tokens: Sequence[int]) -> tuple[int, Iterator[Hashable]]:
        """Like `match`, but finds the sequences on demand. Use them before the tree next changes."""
        page, length = self._descend(self._root, list(tokens))
        return length, self._seq_ids_below(page) if length else iter(())

    def iter_prefixes(self, tokens: Sequence[int]) -> tuple[int, Iterator[Hashable]]:
        """Like `iter_match`, but finds the sequences that `tokens` start with, from the longest."""
        page, length = self._descend(self._root, list(tokens))
        return length, self._seq_ids_above(page if page.end == length else page.parent)

    def fork(self, seq_id: Hashable, parent_seq_id: Hashable, forked_offset: int) -> None:
        """Start a sequence with the parent's first `forked_offset` tokens."""
        self._check_unused(seq_id)
        page = self._last_page(parent_seq_id)
        if not 1 <= forked_offset <= page.end:
            raise ValueError(f"forked_offset must be from 1 to {page.end}, not {forked_offset}")
        self._place(seq_id, self._split(page, forked_offset))

    def rollback(self, seq_id: Hashable, num_tokens: int) -> None:
        """Drop the last tokens. Dropping all of them leaves an empty sequence."""
        page = self._last_page(seq_id)
        if not 0 <= num_tokens <= page.end:
            raise ValueError(f"num_tokens must be from 0 to {page.end}, not {num_tokens}")
        self._move(seq_id, self._split(page, page.end - num_tokens))

    def remove(self, seq_id: Hashable) -> None:
        """Forget a sequence, and free what no other sequence shares."""
        page = self._last_page(seq_id)
        del self._last_pages[seq_id], page.seq_ids[seq_id]
        self._prune(page)

    def get(self, seq_id: Hashable) -> list[int]:
        return self.get_tail(seq_id, self.get_length(seq_id))

    def get_tail(self, seq_id: Hashable, num_tokens: int) -> list[int]:
        """Up to `num_tokens` of a sequence's last tokens."""
        page, runs = self._last_page(seq_id), []
        start = max(0, page.end - num_tokens)
        while page.end > start:
            runs.append(page.tokens[max(0, start - page.parent.end) :])
            page = page.parent
        return [token for run in reversed(runs) for token in run]

    def get_length(self, seq_id: Hashable) -> int:
        return self._last_page(seq_id).end

    def free_capacity(self) -> int:
        """How many tokens fit in the pool's free pages. The pool grows when they run out."""
        return len(self._free_pages) * PAGE_TOKENS

    def _last_page(self, seq_id: Hashable) -> _Page:
        if seq_id not in self._last_pages:
            raise KeyError(f"unknown sequence {seq_id!r}")
        return self._last_pages[seq_id]

    def _check_unused(self, seq_id: Hashable) -> None:
        if seq_id in self._last_pages:
            raise ValueError(f"sequence {seq_id!r} already exists")

    def _place(self, seq_id: Hashable, page: _Page) -> None:
        self._last_pages[seq_id] = page
        page.seq_ids[seq_id] = None

    def _move(self, seq_id: Hashable, page: _Page) -> None:
        previous = self._last_pages[seq_id]
        del previous.seq_ids[seq_id]
        self._place(seq_id, page)
        self._prune(previous)

    @staticmethod
    def _descend(page: _Page, tokens: list[int]) -> tuple[_Page, int]:
        """Follow `tokens` down from a page's end. Gives the last page entered and the depth reached."""
        start = page.end
        while (offset := page.end - start) < len(tokens) and tokens[offset] in page.children:
            page = page.children[tokens[offset]]
            run = tokens[offset : page.end - start]
            if run != page.tokens:
                common = next((i for i, token in enumerate(run) if token != page.tokens[i]), len(run))
                return page, start + offset + common
        return page, page.end

    @staticmethod
    def _seq_ids_below(page: _Page) -> Iterator[Hashable]:
        branches: list[Iterator[_Page]] = [iter([page])]
        while branches:
            if (child := next(branches[-1], None)) is None:
                branches.pop()
            else:
                yield from reversed(child.seq_ids)
                branches.append(reversed(child.children.values()))

    def _seq_ids_above(self, page: _Page) -> Iterator[Hashable]:
        while page is not self._root:
            yield from page.seq_ids
            page = page.parent

    def _split(self, page: _Page, depth: int) -> _Page:
        """The page that ends at `depth` on the path to `page`, made by cutting one in two if need be."""
        while page is not self._root and page.parent.end >= depth:
            page = page.parent
        if page.end == depth:
            return page
        cut = depth - page.parent.end
        head = self._new_page(page.parent, page.tokens[:cut])
        del page.tokens[:cut]
        self._link(head, page)
        return head

    def _prune(self, page: _Page) -> None:
        """Free pages that lead to no sequence, then join the last one left to an only child."""
        while page is not self._root and not page.seq_ids and not page.children:
            del page.parent.children[page.tokens[0]]
            self._free_pages.append(page)
            page = page.parent
        if page is not self._root and not page.seq_ids and len(page.children) == 1:
            (child,) = page.children.values()
            if len(page.tokens) + len(child.tokens) <= PAGE_TOKENS:
                child.tokens[:0] = page.tokens
                self._link(page.parent, child)
                page.children.clear()
                self._free_pages.append(page)

    def _new_page(self, parent: _Page, tokens: list[int]) -> _Page:
        page = self._free_pages.pop() if self._free_pages else _Page()
        page.tokens, page.end = tokens, parent.end + len(tokens)
        self._link(parent, page)
        return page

    @staticmethod
    def _link(parent: _Page, child: _Page) -> None:
        child.parent = parent
        parent.children[child.tokens[0]] = child
