"""References to blobs, and the names that they stand for."""

from collections.abc import Callable
from typing import Any, NamedTuple

from paramreg.caffe2.errors import Caffe2RuntimeError, Caffe2TypeError
from paramreg.caffe2.python.scope import CurrentNameScope
from paramreg.registry.rules import warn_of_native_scope


class BlobReference:
    """A blob's full name. Unlike a string, it takes no name scope when an operator uses it."""

    def __init__(self, name: object, net: Any = None) -> None:
        self._name = name if type(name) is str else blob_name(name)
        self._from_net = net
        #: Whatever the program wants to note about the blob.
        self.meta: dict[str, Any] = {}

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, BlobReference):
            return self._name == other._name
        return isinstance(other, str | bytes) and self._name == blob_name(other)

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f'BlobReference("{self._name}")'

    def __add__(self, suffix: str) -> "BlobReference":
        return BlobReference(self._name + _affix(suffix), self._from_net)

    def __radd__(self, prefix: str) -> "BlobReference":
        return BlobReference(_affix(prefix) + self._name, self._from_net)

    def Net(self) -> Any:
        """The net that made this reference."""
        return self._from_net

    def GetNameScope(self) -> str:
        """The name up to and including its last slash."""
        return self._name[: self._name.rfind("/") + 1]

    def GetUnscopedName(self) -> str:
        """The name after its last slash."""
        return self._name.rpartition("/")[2]

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        """`blob.Add([other], "sum")` is `net.Add([blob, other], "sum")`."""
        if not op_type[:1].isupper():
            raise AttributeError(f"A BlobReference has no attribute {op_type!r}.")
        if self._from_net is None:
            raise AttributeError(f"{self!r} belongs to no net; call net.{op_type}(...) instead.")
        add = getattr(self._from_net, op_type)

        def add_with_blob(inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
            others = [inputs] if isinstance(inputs, ONE_BLOB) else inputs or ()
            return add([self, *others], *args, **kwargs)

        return add_with_blob


ONE_BLOB = (BlobReference, str, bytes)


class GradientSlice(NamedTuple):
    """A sparse gradient: the blob `values` holds the rows that the blob `indices` names."""

    indices: Any
    values: Any


def _affix(text: object) -> str:
    if not isinstance(text, str):
        raise Caffe2RuntimeError(f"Only a string can be added to a BlobReference, not {text!r}.")
    return text


def blob_name(blob: object) -> str:
    """The name of a blob, taking no scope."""
    return blob.decode() if isinstance(blob, bytes) else str(blob)


def ScopedName(name: str | bytes) -> str:
    """`name` inside the current name scope."""
    full = CurrentNameScope() + blob_name(name)
    warn_of_native_scope(full)
    return full


def ScopedBlobReference(name: str | bytes, net: Any = None) -> BlobReference:
    """A reference to `name` inside the current name scope."""
    return BlobReference(ScopedName(name), net)


def scoped_names(blobs: Any) -> tuple[str, ...]:
    """The full names of an operator's inputs or outputs: one blob, or a sequence of them."""
    if type(blobs) is list or (not isinstance(blobs, ONE_BLOB) and hasattr(blobs, "__iter__")):
        return tuple(map(_scoped_name, blobs))
    return (_scoped_name(blobs),)


def _scoped_name(blob: Any) -> str:
    if isinstance(blob, BlobReference):
        return blob._name
    if not isinstance(blob, str | bytes):
        raise Caffe2TypeError(f"A blob is a string or a BlobReference, not {blob!r:.60}.")
    return ScopedName(blob)
