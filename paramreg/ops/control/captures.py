"""The blobs that nested nets share with the net around them.

In Caffe2, the nets of an `If` or a `While` read and write outer blobs by name, whether or not the
operator lists them. Here every pass follows an operator's inputs and outputs alone, and may rename
them. So `with_captures` lists those blobs, and notes what the nested nets call each.
`without_captures` gives Caffe2's form back.
"""

from collections import ChainMap
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from paramreg.errors import ParamregError
from paramreg.graph import Graph, Op
from paramreg.graph.versions import read_from_outside, written_by
from paramreg.ops.arguments import Ints, Strings, reader_for
from paramreg.ops.base import OPERATORS, in_operator

CONTROL_FLOW = frozenset({"If", "While", "Do"})
#: The arguments that hold the nested nets' names for the inputs and for the outputs, and how many
#: of each the operator listed by itself.
READS, WRITES, LISTED = "paramreg_reads", "paramreg_writes", "paramreg_listed"
#: What `READS` and `WRITES` call the scope of a `Do`.
SCOPE = "paramreg/scope"
#: The argument in which a saved nested operator keeps the aliases that it read parameters by.
_VIA = "paramreg_via"
#: Ends the name of the last output, which holds what the gradient needs.
TRACE = "_autosplit_trace"

_strings, _ints = reader_for(Strings)[0], reader_for(Ints)[0]


def subnets(op: Op) -> dict[str, Graph]:
    """The nets that an operator holds, by argument."""
    return {name: net for name, net in op.args.items() if isinstance(net, Graph)}


def with_captures(ops: Sequence[Op], outside: Iterable[str] = ()) -> Sequence[Op]:
    """`ops`, each listing the blobs that its nets share. The same object if none has any.

    `outside` names the blobs that have a value before the first operator. One that a branch may
    leave as it is becomes an input too.
    """
    kinds = {op.type for op in ops}
    if kinds <= OPERATORS.keys() - CONTROL_FLOW:
        return ops
    return _captured_ops(ops, ChainMap(dict.fromkeys(outside)))


def _captured_ops(ops: Sequence[Op], outside: ChainMap[str, None]) -> tuple[Op, ...]:
    defined, captured = outside.new_child(), []
    for op in ops:
        is_open = op.type in CONTROL_FLOW or (op.type not in OPERATORS and subnets(op))
        if is_open and READS not in op.args:
            op = _captured(op, defined)
        captured.append(op)
        defined.update(dict.fromkeys(op.inputs + op.outputs))
    return tuple(captured)


def _captured(op: Op, outside: ChainMap[str, None]) -> Op:
    asked = op.via or op.inputs
    defined = outside.new_child(dict.fromkeys(asked))
    inner, visible = dict[str, str](), defined
    if op.type == "Do":
        inner = _bindings(_as_asked(op))
        visible = ChainMap({name: None for blob, name in inner.items() if blob in defined})
    nets = {
        name: replace(net, ops=_nested_ops(net.ops, visible, bool(op.via)))
        for name, net in subnets(op).items()
    }
    first = nets["cond_net"].ops if op.type == "While" and "cond_net" in nets else ()
    read = [name for net in nets.values() for name in read_from_outside((*first, *net.ops))]
    written = [name for net in nets.values() for name in written_by(net.ops)]
    if op.type == "Do":  # Its other blobs are its own.
        outer = {name: blob for blob, name in inner.items()}
        read, written = ([outer[n] for n in names if n in outer] for names in (read, written))
    elif op.type not in CONTROL_FLOW:  # It may give its nets blobs of its own making.
        read = [name for name in read if name in defined]
    outputs = _extended(_as_asked(op).outputs, (n for n in written if not n.endswith(TRACE)))
    reads = _extended(asked, [*read, *(name for name in outputs if name in defined)])
    inputs = (*op.inputs, *reads[len(asked) :])
    args = {
        **op.args,
        **nets,
        READS: tuple(inner.get(name, name) for name in reads),
        WRITES: tuple(inner.get(name, name) for name in outputs),
        LISTED: (len(op.inputs), len(op.outputs)),
    }
    outputs = tuple(map(dict(zip(asked, op.inputs)).get, outputs, outputs))
    if op.type in CONTROL_FLOW:
        outputs += ((*outputs, *inputs, op.type)[0] + TRACE,)
    return op._replace(inputs=inputs, outputs=outputs, args=args, via=op.via and reads)


def _extended(names: tuple[str, ...], more: Iterable[str]) -> tuple[str, ...]:
    listed = set(names)
    return (*names, *(name for name in dict.fromkeys(more) if name not in listed))


def _nested_ops(ops: Sequence[Op], outside: ChainMap[str, None], by_alias: bool) -> tuple[Op, ...]:
    """Captured operators, which read each parameter by the name that it was requested by."""
    restored = []
    for op in ops:
        if by_alias and _VIA in op.args:
            args = {name: value for name, value in op.args.items() if name != _VIA}
            op = op._replace(args=args, via=_strings(op.args[_VIA]))
        restored.append(op)
    return tuple(map(_as_asked, _captured_ops(restored, outside)))


def _as_asked(op: Op) -> Op:
    """An operator that reads, and updates, each parameter under its requested name."""
    if not op.via:
        return op
    keys = op.args.get(READS, op.inputs), op.args.get(WRITES, op.outputs)
    outputs = (
        *map(dict(zip(keys[0], op.via)).get, keys[1], op.outputs),
        *op.outputs[len(keys[1]) :],
    )
    return op._replace(inputs=op.via, outputs=outputs, via=())


def _bindings(op: Op) -> dict[str, str]:
    """For a `Do`: what its net calls each of its inputs and outputs."""
    blobs = op.inputs[:-1] + op.outputs[:-1]
    try:
        if not op.inputs or op.inputs[-1:] != op.outputs[-1:]:
            raise ParamregError("its last input and its last output must be one scope")
        names, places = op.args.get("inner_blobs", ()), op.args.get("outer_blobs_idx", ())
        try:
            inner = {blobs[at]: n for n, at in zip(_strings(names), _ints(places), strict=True)}
        except (TypeError, ValueError, IndexError):
            inner = {"": ""}
        if inner.keys() != set(blobs) or not len(set(inner.values())) == len(inner) == len(names):
            raise ParamregError("inner_blobs and outer_blobs_idx must name each of its blobs once")
    except ParamregError as error:
        raise in_operator(op, error) from None
    return inner | {op.inputs[-1]: SCOPE}


def without_captures(ops: Sequence[Op], results: Iterable[str] | None = None) -> Iterator[Op]:
    """The operators as Caffe2 runs them: their nets use the outer blobs' own names.

    A net that declares its inputs and its `results` must also list a source for each blob that it
    reads or gives, so then an If or a While lists those.
    """
    unlisted: Container[str] | None = None
    for op in ops:
        if READS not in op.args:
            yield op
            continue
        if unlisted is None:
            unlisted = () if results is None else _unlisted(ops, results)
        args = dict(op.args)
        reads, writes, (n_inputs, n_outputs) = map(args.pop, (READS, WRITES, LISTED))
        n_inputs = len(reads) if op.via and op.type == "If" else n_inputs  # Aliases are listed.
        outer = dict(zip(reads, op.inputs)) | dict(zip(writes, op.outputs))
        for name, blob in dict(zip(reads, op.inputs)).items():
            if outer[name] != blob:  # One name is read from one blob, and written to another.
                yield Op("Copy", (blob,), (outer[name],), site=op.site)
        inputs, outputs = tuple(map(outer.__getitem__, reads[:n_inputs])), op.outputs[:n_outputs]
        if op.type in ("If", "While"):
            outputs = _extended(
                tuple(dict.fromkeys(outputs)), filter(unlisted.__contains__, op.outputs)
            )
        names, via = outer, op.via[:n_inputs]
        if op.type == "Do":  # It renames by itself, but takes no blob twice.
            inputs, outputs, via = tuple(dict.fromkeys(inputs)), tuple(dict.fromkeys(outputs)), ()
            inner = {outer[name]: name for name in _strings(args.get("inner_blobs", ()))}
            names = {name: inner.get(blob, name) for name, blob in outer.items()}
            args["inner_blobs"] = tuple(inner.values())
            args["outer_blobs_idx"] = tuple(map((inputs[:-1] + outputs).index, inner))
        aliases = {name: asked for name, asked in zip(reads, via) if asked != outer[name]}
        args |= {key: _released(net, names, aliases) for key, net in subnets(op).items()}
        yield op._replace(inputs=inputs, outputs=outputs, args=args, via=via)


def renamed(op: Op, names: Mapping[str, str]) -> Op:
    """An operator in Caffe2's form on other blobs, which the nets of an If or a While follow."""
    if op.type not in ("If", "While"):
        return op.renamed(names)
    nets = {
        key: _holding(net, [renamed(inner, names) for inner in net.ops], names)
        for key, net in subnets(op).items()
    }
    return op.renamed(names)._replace(args={**op.args, **nets})


def _unlisted(ops: Sequence[Op], results: Iterable[str]) -> set[str]:
    """The blobs that seem to come from outside, going by what the operators list, but do not."""
    counts = [op.args.get(LISTED, (None, None)) for op in ops]
    listed = [op._replace(outputs=op.outputs[:n]) for op, (_, n) in zip(ops, counts)]
    return read_from_outside(listed, results).keys() - read_from_outside(ops).keys()


def _released(net: Graph, names: Mapping[str, str], aliases: Mapping[str, str]) -> Graph:
    """A nested net on the outer blobs, whose operators note the `aliases` that they read."""
    ops = []
    for op in net.ops:
        via = tuple(aliases.get(name) or names.get(name, name) for name in op.inputs)
        has_alias = not aliases.keys().isdisjoint(op.inputs)
        ops.append(op.renamed(names)._replace(via=via if has_alias else ()))
    ops = [
        op._replace(args={**op.args, _VIA: op.via}, via=()) if op.via else op
        for op in without_captures(ops)
    ]
    return _holding(net, ops, names)


def _holding(net: Graph, ops: Sequence[Op], names: Mapping[str, str]) -> Graph:
    """A net with other operators, and its declared inputs and outputs renamed."""
    inputs, outputs = (
        tuple(dict.fromkeys(map(names.get, blobs, blobs))) for blobs in (net.inputs, net.outputs)
    )
    return replace(net, ops=tuple(ops), inputs=inputs, outputs=outputs)
