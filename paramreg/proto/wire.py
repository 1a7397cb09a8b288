"""Protobuf's wire format, for messages that come by the thousand.

Joining their bytes and parsing them once takes a third of the time of setting their fields. The
bytes are held as Latin-1 text, so that an ASCII name joins them as it is.
"""

import functools
from collections.abc import Iterable
from typing import Any

_CONTINUED = [chr(0x80 | bits) for bits in range(0x80)]


def varint(number: int) -> str:
    """An integer from 0 up: seven bits a byte, and the top bit set in all but the last."""
    text = ""
    while number > 0x7F:
        text += _CONTINUED[number & 0x7F]
        number >>= 7
    return text + chr(number)


class Field(dict[int, str]):
    """A field of a message class. By its size, what goes before a value of bytes."""

    def __init__(self, message: Any, name: str) -> None:
        number = message.DESCRIPTOR.fields_by_name[name].number
        self._of_integer, self._of_bytes = varint(number << 3), varint(number << 3 | 2)

    def __missing__(self, size: int) -> str:
        head = self._of_bytes + varint(size)
        if size < 1 << 10:
            self[size] = head
        return head

    def integer(self, number: int) -> str:
        """The field with an integer from 0 up."""
        return self._of_integer + varint(number)

    def nested(self, body: str) -> str:
        """The field with a message."""
        return self[len(body)] + body

    def text(self, text: str) -> str:
        """The field with a string."""
        data = text if text.isascii() else text.encode().decode("latin-1")
        return self[len(data)] + data


@functools.cache
def fields(message: Any, names: str) -> list[Field]:
    """The fields of a message class that some words name."""
    return [Field(message, name) for name in names.split()]


def encoded(message: Any) -> str:
    """The fields of a message, to join with others of its class."""
    return str(message.SerializePartialToString(), "latin-1")


def merge(message: Any, pieces: Iterable[str]) -> None:
    """Add fields to a message."""
    message.MergeFromString("".join(pieces).encode("latin-1"))
