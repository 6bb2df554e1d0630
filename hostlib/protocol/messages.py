"""What both ends of a control connection share: its version, and how they name each other."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable
from typing import Any

from switchsum.hostlib.description import JobDescription

PROTOCOL_VERSION = 4
MAIN_STREAM = ""
SUM, COPY = "sum", "copy"  # The two kinds of collective, of which one each can run at once.
RANK_COUNTERS = ("sent", "resent", "marks", "window", "switch_bytes", "host_bytes")
SILENT_S = 1.0  # A rank or server that leaves a question unanswered for this long is silent.
LENGTHS = struct.Struct("!II")  # Of a message's JSON, and of the raw bytes after it.

Message = dict[str, Any]

_ENCODER = json.JSONEncoder(check_circular=False)


def pack_message(message: Message, data: bytes) -> bytes:
    text = _ENCODER.encode(message).encode()
    return LENGTHS.pack(len(text), len(data)) + text + data


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    return ("rank " if len(numbers) == 1 else "ranks ") + ", ".join(numbers)


def name_server(description: JobDescription) -> str:
    return f"the server of tenant {description.tenant} on {description.server.host}"
