"""A net as DOT: scopes are boxes, and a shared parameter is one coloured node."""

import html
import re
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from paramreg.checkpoints.files import PathLike, replacing
from paramreg.errors import ParamregError
from paramreg.formats.drawing.folding import Scope, common_scope, constant_makers, fold
from paramreg.graph import Op, Shape, Versions
from paramreg.model import Net
from paramreg.registry.table import printable

#: A fill and a line colour for each layer that is shared.
_COLOURS = (
    ("#ffe3c2", "#c96a00"),
    ("#d3ecd3", "#2e7d32"),
    ("#e7dbf7", "#6f42c1"),
    ("#fbd7e0", "#c2255c"),
    ("#cdeeee", "#0b7a7a"),
    ("#f3ecb9", "#857400"),
)
_PREAMBLE = """digraph model {
graph [fontname=Helvetica fontsize=12 bgcolor=white pad=0.15 nodesep=0.3 ranksep=0.3 newrank=true]
graph [labeljust=l style="rounded,filled"]
node [fontname=Helvetica fontsize=12 shape=box style="rounded,filled" fillcolor=white \
color="#57606a" height=0.3 margin="0.12,0.04"]
edge [fontname=Helvetica fontsize=9 color="#57606a" fontcolor="#57606a" arrowsize=0.7]"""
_END = 'style=filled fillcolor="#ddebff" color="#2b66c4"'
_DEEPEST_BOX = 6
_LONGEST_LINE = 48


def to_dot(net: Net, outputs: Sequence[str], *, folded: bool = True) -> str:
    """The picture of a net. `folded` draws one turn of what repeats, and no constants."""
    return "\n".join([_PREAMBLE, *_Picture(net, outputs, folded).lines(), "}\n"])


def save_drawing(path: PathLike, dot: str) -> None:
    """Write DOT as it is, or let Graphviz render it, by the suffix of `path`."""
    kind, data = Path(path).suffix.lower().removeprefix("."), dot.encode()
    if kind in ("svg", "png", "pdf"):
        try:
            done = subprocess.run(["dot", f"-T{kind}"], input=data, capture_output=True)
        except OSError as error:
            raise ParamregError(
                f"Cannot run Graphviz's 'dot' for {path}: {error.strerror}. Install Graphviz, "
                "or write a .dot file."
            ) from None
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip()[:200]
            raise ParamregError(f"Graphviz could not draw {path}: {reason}")
        data = done.stdout
    elif kind not in ("dot", "gv"):
        raise ParamregError(f"Cannot draw to {path}: use .svg, .png, .pdf or .dot.")
    with replacing(path) as file:
        file.write(data)


def _label(title: str, *details: str) -> str:
    """A bold line over small ones. Names stay text."""
    lines = [f"<b>{_escaped(title) or ' '}</b>"]
    lines += [f'<font point-size="9">{_escaped(line)}</font>' for line in details if line]
    rows = "".join(f"<tr><td>{line}</td></tr>" for line in lines)
    return f'label=<<table border="0" cellspacing="0" cellpadding="1">{rows}</table>>'


def _escaped(text: str) -> str:
    if len(text) > _LONGEST_LINE:
        text = f"{text[:16]}…{text[17 - _LONGEST_LINE :]}"
    # Graphviz expands \N and the like even in an HTML label.
    return html.escape(printable(text)).replace("\\", "\\\\")


def _dims(shape: Shape | None) -> str:
    return "×".join("?" if dim is None else str(dim) for dim in shape or ())


def _scope(name: str) -> Scope:
    return tuple(filter(None, name.split("/")[:-1]))[:_DEEPEST_BOX]


class _Picture:
    """The nodes of a net, sorted into boxes, and its edges."""

    def __init__(self, net: Net, outputs: Sequence[str], folded: bool) -> None:
        self.net, self.versions, self.outputs = net, Versions(net.plain_graph().ops), outputs
        ops = self.versions.ops
        self.parameters = net.stored_types()
        self.scopes = [_scope(op.outputs[0] if op.outputs else "") for op in ops]
        uses = defaultdict(list)
        for op, scope in zip(ops, self.scopes):
            for name in self.parameters.keys() & op.inputs:
                uses[name].append(scope)
        self.shared = {name: len(uses[name]) for name in self.parameters if uses[name][1:]}
        #: A shared parameter is drawn in the innermost box that holds all its uses.
        self.homes = {name: common_scope(uses[name]) for name in self.shared}
        #: For each operator in the picture, the one that is drawn for it.
        self.twins = self._folded() if folded else {index: index for index in range(len(ops))}
        #: Per box, the scopes that it stands for.
        self.members: dict[Scope, dict[Scope, None]] = defaultdict(dict)
        for index, twin in self.twins.items():
            for depth in range(len(self.scopes[index]) + 1):
                self.members[self.scopes[twin][:depth]][self.scopes[index][:depth]] = None
        self.nodes: dict[Scope, list[str]] = defaultdict(list)
        self.edges: dict[str, None] = {}
        self.colours: dict[str, str] = {}

    def _folded(self) -> dict[int, int]:
        constants = constant_makers(self.versions, self.outputs)
        kept = [index for index in range(len(self.scopes)) if index not in constants]
        scopes = [self.scopes[index] for index in kept]
        looks = [self._look(self.versions.ops[index], self.scopes[index]) for index in kept]
        places, makers = {index: n for n, index in enumerate(kept)}, self.versions.producers
        gaps = [
            tuple(n - places.get(makers[value], n) for value in self.versions.reads[index])
            for n, index in enumerate(kept)
        ]
        return {index: kept[twin] for index, twin in zip(kept, fold(looks, scopes, gaps))}

    def _look(self, op: Op, scope: Scope) -> object:
        """What must agree for two operators to be drawn as one."""
        reads = tuple(
            name if name in self.shared else self.parameters.get(name) for name in op.inputs
        )
        results = tuple(map(self.net.computed_types().get, op.outputs))
        return op.type, reads, results, tuple(re.sub(r"\d+", "0", part) for part in scope)

    def lines(self) -> Iterator[str]:
        for index, times in Counter(self.twins.values()).items():
            self._operator(index, times)
        self._sources()
        for index, twin in self.twins.items():
            for value in self.versions.reads[index]:
                self._flow(value, twin)
        for number, name in enumerate(self.outputs):
            known = self.net.computed_types().get(name)
            label = _label(name, _dims(known.shape) if known else "")
            self.nodes[()].append(f"out{number} [{label} {_END}]")
            if name in self.versions.final and (source := self._source(self.versions.final[name])):
                self.edges[f"{source} -> out{number}"] = None
        yield from self._box(())
        yield from self.edges

    def _operator(self, index: int, times: int) -> None:
        op, scope = self.versions.ops[index], self.scopes[index]
        own = [name for name in op.inputs if name in self.parameters and name not in self.shared]
        details = [
            f"{name.rpartition('/')[2]}  {_dims(self.parameters[name].shape)}" for name in own
        ]
        if op.outputs and self.versions.final[op.outputs[0]] == self.versions.writes[index][0]:
            known = self.net.computed_types().get(op.outputs[0])
            details.append(f"→ {_dims(known.shape)}" if known and known.shape else "")
        title = op.type if times <= len(self.members[scope]) else f"{op.type}  × {times}"
        self.nodes[scope].append(f"op{index} [{_label(title, *details)}]")

    def _sources(self) -> None:
        """The inputs and the shared parameters."""
        layers: dict[str, int] = {}
        for name, value in self.versions.external.items():
            if name in self.shared:
                layer = layers.setdefault(name.rpartition("_")[0] or name, len(layers))
                fill, self.colours[name] = _COLOURS[layer % len(_COLOURS)]
                shape = self.parameters[name].shape
                size = _dims(shape) or ("?" if shape is None else "scalar")
                label = _label(name, f"{size}, {self.shared[name]} uses")
                style = f'fillcolor="{fill}" color="{self.colours[name]}"'
                box = self.homes[name] if self.homes[name] in self.members else ()
                self.nodes[box].append(f"in{value} [{label} {style}]")
            elif name not in self.parameters:
                known = self.net.input_types.get(name)
                box = _scope(name) if _scope(name) in self.members else ()
                label = _label(
                    name.rpartition("/")[2] if box else name, _dims(known.shape) if known else ""
                )
                self.nodes[box].append(f"in{value} [{label} {_END}]")

    def _source(self, value: int) -> str | None:
        """The node that a value comes from. A constant, or a parameter with one use, has none."""
        name, producer = self.versions.names[value], self.versions.producers[value]
        if name in self.parameters and name in self.versions.external:
            return f"in{self.versions.external[name]}" if name in self.shared else None
        if producer < 0:
            return f"in{value}"
        return f"op{self.twins[producer]}" if producer in self.twins else None

    def _flow(self, value: int, reader: int) -> None:
        name, producer = self.versions.names[value], self.versions.producers[value]
        style = ""
        if name in self.colours:
            style = f' [color="{self.colours[name]}" penwidth=1.3]'
        elif self.twins.get(producer, -1) >= reader:
            style = ' [style=dashed constraint=false xlabel="next"]'
        if source := self._source(value):
            self.edges[f"{source} -> op{reader}{style}"] = None

    def _box(self, scope: Scope) -> Iterator[str]:
        yield from self.nodes[scope]
        for number, (inner, members) in enumerate(self.members.items()):
            if inner and inner[:-1] == scope:
                names = list(dict.fromkeys(member[-1] for member in members))
                title = f"{names[0]} … {names[-1]}  × {len(names)}" if names[1:] else names[0]
                fill = ("#eaeef2", "#f6f8fa")[len(inner) % 2]
                line = 'color="#57606a" penwidth=2' if names[1:] else 'color="#c4ccd4" penwidth=1'
                yield f"subgraph cluster{number} {{"
                yield f'graph [{_label(title)} fillcolor="{fill}" {line}]'
                yield from self._box(inner)
                yield "}"
