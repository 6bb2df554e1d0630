"""The server's verdict on one call of each rank: what they agree on, or how they differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from switchsum.hostlib.protocol import inline
from switchsum.hostlib.protocol.codec import EXPONENT
from switchsum.hostlib.protocol.messages import COPY, Message, name_ranks

_ADVICE = "give each thread's calls a stream of their own with switchsum.hostlib.stream(name)"


class Opening(NamedTuple):
    message: Message
    data: bytes  # Exponents, or the values of a very short array.
    arrived_at: float


def agree(openings: Sequence[Opening], members: Sequence[int] = ()) -> tuple[Message, bytes]:
    """The largest exponent for each block, or the sum of inline values, or the reason for neither."""
    members = members or range(len(openings))
    copies = openings[0].message.get("exchange") == COPY
    askers: dict[tuple[str, int], list[int]] = {}
    for rank, opening in zip(members, openings, strict=True):
        length = 0 if copies else len(opening.data)
        askers.setdefault((str(opening.message.get("collective")), length), []).append(rank)
    if len(askers) > 1:
        sides = "; ".join(f"{name_ranks(ranks)}: {collective}" for (collective, _), ranks in askers.items())
        return _mismatch(f"the ranks asked for different collectives: {sides}")
    try:
        if disorder := _threads_out_of_step([opening.message for opening in openings]):
            return _mismatch(f"{disorder}; {_ADVICE}")
        if copies:
            return _agree_on_lengths(openings, members)
        if openings[0].message.get("inline"):
            return {"type": "go"}, inline.combine([opening.data for opening in openings])
        largest = np.frombuffer(openings[0].data, EXPONENT).astype(np.int16)
    except (KeyError, TypeError, ValueError) as error:
        return _mismatch(f"a rank's opening message is malformed: {error}")
    for opening in openings[1:]:
        np.maximum(largest, np.frombuffer(opening.data, EXPONENT), out=largest)
    return {"type": "go", "exchange": openings[0].message.get("exchange")}, largest.astype(EXPONENT).tobytes()


def _agree_on_lengths(openings: Sequence[Opening], members: Sequence[int]) -> tuple[Message, bytes]:
    """A copy that all ranks have put in their messages needs no exchange."""
    lengths = [int(opening.message["length"]) for opening in openings]
    for rank, opening in zip(members, openings, strict=True):
        if (room := opening.message["room"]) not in (None, sum(lengths)):
            call = opening.message["collective"]
            return _mismatch(f"{call} gives {sum(lengths)} bytes, but the output of rank {rank} holds {room}")
    if lengths == [len(opening.data) for opening in openings]:
        return {"type": "go", "lengths": lengths}, b"".join(opening.data for opening in openings)
    return {"type": "go", "lengths": lengths, "exchange": COPY}, b""


def _threads_out_of_step(messages: Sequence[Message]) -> str:
    """Calls that look alike are not the same call if one rank's thread has a namesake that is yet to call."""
    if racing := [rank for rank, message in enumerate(messages) if message.get("racing")]:
        return (
            f"two threads of {name_ranks(racing)} are in {messages[0]['collective']} at once, in no set order"
        )
    callers = {rank: message["caller"] for rank, message in enumerate(messages) if "caller" in message}
    if not callers:
        return ""
    firsts = {thread: (rank, process) for rank, (process, thread, _) in reversed(callers.items())}
    for rank, (process, thread, named_threads) in callers.items():
        for other in named_threads:
            if other != thread and other in firsts and firsts[other][1] != process:
                sides = f"rank {firsts[other][0]} from {other!r}, and rank {rank} from {thread!r}"
                return f"the ranks called {messages[0]['collective']} from different threads: {sides}"
    return ""


def _mismatch(why: str) -> tuple[Message, bytes]:
    return {"type": "mismatch", "why": why}, b""
