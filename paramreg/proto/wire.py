"""Protobuf's wire format, for messages that come by the thousand.

Joining their bytes and parsing them once takes a third of the time of setting their fields. The
bytes are held as Latin-1 text, so that an ASCII name joins them as it is.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

_CONTINUED = [chr(0x80 | bits) for bits in range(0x80)]
_BATCH = 1 << 10
_FIXED_SIZES = {1: 8, 5: 4}  # By wire type.


def varint(text: str, number: int) -> str:
    """`text`, and an integer from 0 up: seven bits a byte, the top bit set in all but the last."""
    while number > 0x7F:
        text += _CONTINUED[number & 0x7F]
        number >>= 7
    return text + chr(number)


class Field(dict[int, str]):
    """A field of a message class. By its size, what goes before a value of bytes."""

    def __init__(self, message: Any, name: str) -> None:
        self.number = number = message.DESCRIPTOR.fields_by_name[name].number
        self._tag = varint("", number << 3 | 2)
        #: The field with an integer from 0 up.
        self.integer = functools.partial(varint, varint("", number << 3))

    def __missing__(self, size: int) -> str:
        head = varint(self._tag, size)
        if size < 1 << 10:
            self[size] = head
        return head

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


def joined(pieces: Iterable[str]) -> bytes:
    """The serialized message that has these fields."""
    return "".join(pieces).encode("latin-1")


def merge(message: Any, pieces: Iterable[str]) -> None:
    """Add fields to a message. They go in batches, whose memory serves again."""
    pieces = iter(pieces)
    while batch := list(itertools.islice(pieces, _BATCH)):
        message.MergeFromString(joined(batch))


def spans(data: Any, first: int, last: int) -> Iterator[tuple[int, int, int | None, int]]:
    """Each field of a message in a buffer: its number, start, start of its bytes if any, and end.

    It stops at anything else than a number or bytes, and leaves that to protobuf's parser.
    """
    while first < last:
        tag, body = _read_varint(data, first, last)
        if tag & 7 in _FIXED_SIZES:
            end = body + _FIXED_SIZES[tag & 7]
        else:
            size, body = _read_varint(data, body, last)
            end = body + size if tag & 7 == 2 else body
        if end > last or tag & 7 not in (0, 1, 2, 5):
            return
        yield tag >> 3, first, body if tag & 7 == 2 else None, end
        first = end


def _read_varint(data: Any, first: int, last: int) -> tuple[int, int]:
    """An integer and its end, which lies beyond `last` if it is cut short."""
    number = 0
    for place in range(first, min(first + 10, last)):
        number |= (data[place] & 0x7F) << 7 * (place - first)
        if data[place] < 0x80:
            return number, place + 1
    return 0, last + 1
