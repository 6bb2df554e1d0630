"""The connections that wait for a run, and which of them have a live rank behind them."""

from __future__ import annotations

from collections.abc import Hashable


class Lobby:
    """A greeting proves little: a cut link can hold it until its rank has ended and been started again.

    So a rank is present only once it has answered a roll call. When every rank has greeted, all are called.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._ranks: dict[Hashable, int] = {}
        self._unanswered: dict[Hashable, int] = {}

    def __contains__(self, link: Hashable) -> bool:
        return link in self._ranks

    def enter(self, link: Hashable, rank: int) -> list[Hashable]:
        """Returns the links to call."""
        self._ranks[link], self._unanswered[link] = rank, 0
        called = list(self._ranks) if len(set(self._ranks.values())) == self._size else [link]
        for each in called:
            self._unanswered[each] += 1
        return called

    def answer(self, link: Hashable) -> None:
        self._unanswered[link] -= 1

    def leave(self, link: Hashable) -> None:
        del self._ranks[link], self._unanswered[link]

    def present(self) -> dict[int, Hashable]:
        """By rank, the links that have answered every call."""
        return {rank: link for link, rank in self._ranks.items() if not self._unanswered[link]}
