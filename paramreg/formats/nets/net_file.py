"""A net as a file, binary or text, and a pair of them as one atomic write."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from paramreg.checkpoints import files, onnx_file
from paramreg.checkpoints.files import PathLike
from paramreg.errors import FormatError
from paramreg.graph import Graph, Op
from paramreg.model import manifest
from paramreg.proto import bulk, schema
from paramreg.proto.convert import MAX_NESTING, graph_from_proto, graph_to_proto

#: Caffe2 loads nothing from a larger net, and says nothing.
MAX_BYTES = 2**31 - 1
# A cut between two operators still parses. So our files start with the manifest and end with this
# argument; protobuf takes fields in any order.
_END = "paramreg_end"
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0b\x0e-\x19\x1b-\x1f]")
_OLD_DEVICE_FIELD = re.compile(r"^([^\"'#\n]*\b)(?:cuda|hip)_gpu_id\b", re.MULTILINE)


class NetFile(NamedTuple):
    """A net that was read, without the arguments that are paramreg's own."""

    path: PathLike
    graph: Graph
    manifest: Any
    is_text: bool


def too_large(what: str) -> FormatError:
    """The error for a net beyond Caffe2's limit."""
    return FormatError(
        f"{what} is over 2 GiB, the limit of one Caffe2 net. Save the values with "
        "save_checkpoint, and the nets without a workspace."
    )


def digest(graph: Graph) -> bytes:
    """A fingerprint of what a net computes."""
    ops = tuple(Op(op.type, op.inputs, op.outputs, op.args) for op in graph.ops)
    data = graph_to_proto(Graph("", ops, graph.inputs, graph.outputs)).SerializeToString()
    return hashlib.blake2b(data, digest_size=16).digest()


def read_net(path: PathLike, *, verify: bool = True) -> NetFile:
    """The net in a file of either form, whatever its extension."""
    with files.reading(path), files.mapped(path) as data:
        if len(data) > MAX_BYTES:
            raise too_large("It")
        if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
            raise FormatError("It is UTF-16 text. Save it as UTF-8.")
        is_text = not _CONTROL_BYTE.search(data[:4096])
        graph = graph_from_proto(_parse_text(data[:])) if is_text else _parse_binary(data)
        return checked(path, graph, is_text, verify)


def checked(path: PathLike, graph: Graph, is_text: bool = False, verify: bool = True) -> NetFile:
    """A net that was read, with its manifest taken out."""
    described = manifest.read(graph)
    if verify and described and described.HasField("seal") and _END not in graph.args:
        raise FormatError("It is cut short: the mark at the end of the net is missing.")
    own = (manifest.ARGUMENT, _END)
    args = {name: value for name, value in graph.args.items() if name not in own}
    return NetFile(path, replace(graph, args=args), described, is_text)


def _parse_text(data: bytes) -> Any:
    from google.protobuf import text_format

    text = _OLD_DEVICE_FIELD.sub(r"\1device_id", data.decode("utf-8-sig", "replace"))
    try:
        return text_format.Parse(text, schema.NetDef())
    except (text_format.ParseError, ValueError) as error:
        raise FormatError(f"It is text, but not a Caffe2 net: {str(error)[:200]}") from None
    except RecursionError:
        raise FormatError(
            f"Nets are nested more than {MAX_NESTING} levels deep, the limit."
        ) from None


def _parse_binary(data: Any) -> Graph:
    if onnx_file.is_onnx(data):
        raise FormatError(
            "It is not a Caffe2 net, but an ONNX model. load_checkpoint reads its weights."
        )
    try:
        message, arrays = bulk.parse(data)
    except DecodeError:
        if data[8:10] == b'{"' or data[:2] == b"PK":
            raise FormatError("It is a checkpoint, not a net. Use load_checkpoint.") from None
        raise FormatError(
            f"It is not a Caffe2 net, or it is damaged, cut short or nested over {MAX_NESTING} "
            "levels deep."
        ) from None
    if any(not op.type for op in message.op):
        raise FormatError(
            "It is not a NetDef: its operators have no type. It may be a MetaNetDef, a plan or "
            "another framework's model."
        )
    return bulk.graph_of(message, arrays)


def encoded(graph: Graph, ops: Iterable[list[Op]], described: Any, text: bool) -> Iterator[bytes]:
    """A net's file in pieces, one for each group of `ops`, so that it is never whole in memory."""
    from google.protobuf import text_format

    def piece(part: Graph) -> bytes:
        message = graph_to_proto(part)
        if not part.name:
            message.ClearField("name")
        data: bytes = (
            text_format.MessageToString(message).encode() if text else message.SerializeToString()
        )
        return data

    yield piece(Graph("", args={manifest.ARGUMENT: described.SerializeToString()}))
    yield piece(replace(graph, ops=()))
    for group in ops:
        yield from [piece(Graph("", tuple(group)))] if text else bulk.encoded_ops(group)
    yield piece(Graph("", args={_END: 1}))


def _pending(path: PathLike) -> Path:
    path = Path(path)
    return path.with_name(f".{path.name}.pending")


def current_predict(init: PathLike, predict: PathLike) -> PathLike:
    """The predict net that belongs to `init`, even if a save was killed between its renames."""
    is_half_done = _pending(predict).exists() and not _pending(init).exists()
    return _pending(predict) if is_half_done else predict


def write_pair(
    init: Path, init_data: Iterable[bytes], predict: Path, predict_data: Iterable[bytes]
) -> None:
    """Replace two files so that `current_predict` finds the old pair or the new, never a mixture.

    Both are first written under pending names. Renaming the init net is the moment of change: a
    pending predict net counts only once the pending init net is gone.
    """

    def settle() -> None:
        if current_predict(init, predict) != predict:
            files.rename(_pending(predict), predict)
        _pending(predict).unlink(missing_ok=True)
        _pending(init).unlink(missing_ok=True)

    with files.writing(init):
        settle()
        try:
            for path, pieces in ((init, init_data), (predict, predict_data)):
                with files.replacing(_pending(path), shown_as=path) as file:
                    for data in pieces:
                        file.write(data)
                        if file.tell() > MAX_BYTES:
                            raise too_large(os.fspath(path))
            files.rename(_pending(init), init)
        finally:
            settle()
