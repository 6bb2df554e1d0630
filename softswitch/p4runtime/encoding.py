"""Encodes the fields that controllers read in bulk. Protobuf in pure Python would hold up the packets' core.

Encoded fields of one message can be joined in any order, also with what protobuf has encoded.
"""

from __future__ import annotations


def nested(field: int, body: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(body)) + body


def scalar(field: int, value: int) -> bytes:
    return _varint(field << 3) + _varint(value) if value else b""


def _varint(value: int) -> bytes:
    octets = bytearray()
    while value > 127:
        octets.append(value & 127 | 128)
        value >>= 7
    octets.append(value)
    return bytes(octets)
