"""Reading a file into nodes. Only pyyaml's parser runs, so no tag can construct an object."""

from collections.abc import Iterator
from typing import Any

import yaml

from paramreg.checkpoints.files import mapped
from paramreg.errors import Site, did_you_mean
from paramreg.formats.yaml import nodes
from paramreg.formats.yaml.nodes import Entry, Limits, Node

_TAG = "tag:yaml.org,2002:"
_HARMLESS_TAGS = {None, *(_TAG + name for name in ("str", "int", "float", "bool", "seq", "map"))}


def read_document(path: str, limits: Limits) -> Node:
    """The one document of a file."""
    with mapped(path) as file:
        data = file[:]
    try:
        documents = [node for node in _Composer(path, data, limits).documents() if not node.is_null]
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, error) from None
    except yaml.reader.ReaderError as error:
        place = Node(Site(path, 1 + data.count(b"\n", 0, error.position)), "")
        raise place.error(f"This is not UTF-8 text: {error.reason}. Save it as UTF-8.") from None
    except (ValueError, OverflowError) as error:  # pyyaml's own, for an escape beyond Unicode.
        raise Node(Site(path, 1), "").error(f"This is not valid YAML: {error}.") from None
    if not documents:
        raise Node(Site(path, 1), "").error("The file holds no model, which needs 'steps'.")
    if len(documents) > 1:
        raise documents[1].error("A second document starts here. A file holds one model.")
    return documents[0]


def _syntax_error(path: str, error: yaml.MarkedYAMLError) -> nodes.YamlError:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    start = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
    context = f" {error.context}{start}" if error.context else ""
    hint = "Check the indentation and the brackets, and quote text that has * { } [ ] or ': '."
    if "'\\t'" in str(error.problem):
        hint = "Indent with spaces, not tabs."
    return Node(Site(path, line), "").error(f"Invalid YAML{context}: {error.problem}. {hint}")


class _Composer:
    """Turns the parser's events into nodes."""

    def __init__(self, path: str, data: bytes, limits: Limits) -> None:
        self._path, self._limits = path, limits
        self._events: Iterator[Any] = yaml.parse(data, yaml.SafeLoader)
        self._anchors: dict[str, Node] = {}

    def documents(self) -> Iterator[Node]:
        return (self._node(e, 1) for e in self._events if isinstance(e, yaml.NodeEvent))

    def _node(self, event: Any, depth: int) -> Node:
        site = Site(self._path, event.start_mark.line + 1)
        node = Node(site, "")
        if isinstance(event, yaml.AliasEvent):
            name = str(event.anchor)
            if name not in self._anchors:
                hint = did_you_mean(name, self._anchors)
                raise node.error(f"No anchor {name!r} ends before this alias.{hint}")
            return self._anchors[name]
        if event.tag not in _HARMLESS_TAGS:
            raise node.error(f"The tag {event.tag!r} has no meaning in a model. Remove it.")
        if isinstance(event, yaml.ScalarEvent):
            node = nodes.scalar(site, event.value, bool(event.style) or event.tag == _TAG + "str")
        else:
            nodes.require_depth(node, depth, self._limits)
            children = self._children(depth + 1)
            if isinstance(event, yaml.SequenceStartEvent):
                node = nodes.sequence(site, children, self._limits)
            else:
                node = nodes.mapping(site, map(Entry, children, children), self._limits)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth)
