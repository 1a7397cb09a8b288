"""Damage to bytes, text, messages and JSON. A fuzzer's input makes every choice."""

import io
import re

from google.protobuf.descriptor import FieldDescriptor

from paramreg.ops import OPERATORS

INTEGERS = [0, 1, 2, 3, 4, 5, 6, 10, 12, 64, -1, -2, 2**16, 2**31 - 1, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, 1.0, -1.0, 0.5, 1e30, 1e-40, float("inf"), float("nan")]
WORDS = ["", "\0", "é/", "..", "float16", "int64", "object", "V0", "f4,f4", "SPARSE", "COMPUTED"]
SIGNS = ["null", "[]", "{}", "{", "}", "[", "$", "*a", "&a ", '"', "\\", "1e99", "<<", "\n", "#"]


class Dice:
    """Reads choices from bytes. Once those run out, every choice is the first."""

    def __init__(self, data):
        self.read = io.BytesIO(data).read

    def below(self, count):
        return int.from_bytes(self.read(1 if count <= 256 else 2), "little") % max(count, 1)

    def pick(self, options):
        return options[self.below(len(options))]

    def turns(self):
        return range(self.pick([1, 1, 1, 2, 2, 4]))


def edit_bytes(dice, data):
    data = bytearray(data)
    for _ in dice.turns():
        at, source, size = dice.below(len(data)), dice.below(len(data)), dice.pick([1, 1, 1, 4, 8])
        number = dice.pick(INTEGERS).to_bytes(8, "little", signed=True)
        new = dice.pick([dice.read(size), number[:size], data[source : source + size]])
        data[at : at + dice.pick([size] * 6 + [0, 40])] = new
    return bytes(data)


def edit_text(dice, text):
    words = re.findall(r"\w+|\s+|.", text)
    for _ in dice.turns():
        spare = dice.pick([words, INTEGERS, FLOATS, WORDS, SIGNS])
        words[dice.below(len(words))] = str(dice.pick(spare))
    return "".join(words)


def edit_json(dice, value, names):
    """Replace one value or key, at any depth."""
    if not value or not isinstance(value, dict | list) or dice.below(8) == 7:
        spare = dice.pick(dice.pick([names, INTEGERS, FLOATS, WORDS, [None, True, [], {}]]))
        return dice.pick([spare, spare, [spare], {dice.pick(names): spare}])
    key = dice.pick(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value, dict) and dice.below(4) == 3:
        value[dice.pick(names)] = value.pop(key)
    else:
        value[key] = edit_json(dice, value[key], names)
    return value


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(part)


def _spare(dice, field, names):
    if field.enum_type:
        return dice.pick(field.enum_type.values).number
    if field.cpp_type == FieldDescriptor.CPPTYPE_STRING:
        own = sorted(OPERATORS) if field.name == "type" else names
        word = dice.pick(dice.pick([own, own, WORDS]))
        return word.encode() if field.type == FieldDescriptor.TYPE_BYTES else word
    if field.cpp_type == FieldDescriptor.CPPTYPE_BOOL:
        return bool(dice.below(2))
    if field.cpp_type in (FieldDescriptor.CPPTYPE_FLOAT, FieldDescriptor.CPPTYPE_DOUBLE):
        return dice.pick(FLOATS)
    number = dice.pick(INTEGERS)
    if field.cpp_type == FieldDescriptor.CPPTYPE_INT64:
        return number
    is_signed = field.cpp_type == FieldDescriptor.CPPTYPE_INT32
    return number if is_signed and abs(number) < 2**31 else number % 2**31


def edit_message(dice, root):
    """Change, add or drop a few fields, at any depth, so that the message still parses."""
    names = sorted(set(re.findall(r'"([\w/:]{1,40})"', str(root))) | {"x"})
    for _ in dice.turns():
        message = dice.pick(list(_messages(root)))
        every = list(message.DESCRIPTOR.fields)
        present = [field for field, _ in message.ListFields()] or every
        field = dice.pick(dice.pick([present, present, present, every]))
        value, drops = getattr(message, field.name), dice.below(5) == 4
        if not hasattr(value, "append"):
            if drops or field.message_type:
                message.ClearField(field.name)
            else:
                setattr(message, field.name, _spare(dice, field, names))
        elif value and drops:
            del value[dice.below(len(value))]
        elif field.message_type:
            twin = dice.pick(value).SerializePartialToString() if value else b""
            value.add().MergeFromString(twin)
        elif value and dice.below(4):
            value[dice.below(len(value))] = _spare(dice, field, names)
        else:
            value.append(_spare(dice, field, names))
