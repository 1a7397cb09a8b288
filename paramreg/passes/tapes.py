"""Which nets use the compiled products, and which of their operators run from tapes.

A tape joins a run of small operators, each of which would cost more in Python than in arithmetic.
"""

import math
from collections.abc import Iterator, Sequence

from paramreg import kernels
from paramreg.arrays import FLOAT32
from paramreg.ops import Operator, bind
from paramreg.passes.flow import Flow, Node

#: With fewer elements than this in all its results, and fewer multiplications than that, a net is
#: not worth the second and the 120 MiB that numba takes to load.
_LEAST_TOTAL, _LEAST_MULTIPLICATIONS = 1 << 19, 1 << 22
#: A matrix of this many elements is beyond the cache, where BLAS does nearly as well.
_BULK = 1 << 20
#: Inference that uses each element of such matrices fewer times than this mostly waits for memory.
_FEW_USES = 128
#: With fewer rows than this, BLAS packs nothing and is up to three times as quick.
_FEW_ROWS = 3
_PRODUCTS = ("FC", "MatMul", "BatchMatMul", "Conv")


def choose_engine(flow: Flow) -> None:
    """Decide what depends on the whole net, and forget the sizes that no pass looks at.

    Else a net with many lists of ids would need a plan for each combination of their lengths.
    """
    flow.suits_blas = suits_blas(flow)
    flow.suits_tapes = not (flow.suits_blas or _is_small(flow))
    sized = [node for node in flow.nodes if node.definition.record is not Operator.record]
    values = {value for node in sized for value in (*node.reads, *node.writes)}
    flow.sizes = [size if value in values else 0 for value, size in enumerate(flow.sizes)]


def suits_blas(flow: Flow) -> bool:
    """Whether a net would gain too little from compiled products to pay for loading numba.

    That is so if it is small, if it mostly multiplies matrices by vectors, or if its matrices are
    large. A net's products all go one way, since the threads of each kind would spin on the cores
    that the others need.
    """
    products = _products(flow)
    works = [_multiplications(flow, node) for node in products]
    if _is_small(flow) and all(works):  # Some sizes may be unknown until the run.
        return True
    if not products or any("Conv" in node.op.type for node in products):
        return False
    matrices = [max(node.reads[:2], key=flow.size) for node in products]
    sizes = list(map(flow.size, matrices))
    if min(sizes) >= _BULK or (all(works) and sum(works) < _FEW_ROWS * sum(sizes)):
        return True
    bulk = sum(size for size in map(flow.size, set(matrices)) if size >= _BULK)
    return sum(works) < _FEW_USES * bulk and not any(node.is_gradient for node in flow.nodes)


def _products(flow: Flow) -> list[Node]:
    return [node for node in flow.nodes if node.op.type.startswith(_PRODUCTS)]


def _is_small(flow: Flow) -> bool:
    total = sum([flow.size(value) for node in flow.nodes for value in node.writes])
    work = sum([_multiplications(flow, node) for node in _products(flow)])
    return total < _LEAST_TOTAL and work < _LEAST_MULTIPLICATIONS


def _multiplications(flow: Flow, node: Node) -> int:
    """Roughly: a product of matrices of m·k and k·n elements has m·n, and takes m·k·n."""
    third = node.reads[2] if node.op.type.endswith("Gradient") else node.writes[0]
    return math.isqrt(math.prod(map(flow.size, (*node.reads[:2], third))))


#: A node with more elements than this is a run by itself, which threads share.
_LARGE = 1 << 16
#: A run's inputs and outputs all exist at once, so it ends after this many elements.
_MOST_PER_RUN = 1 << 23
_LEAST_NODES = 3


def record_runs(flow: Flow) -> None:
    """Make each run of operators that have a `record` method one node, for a tape to replay."""
    if not (flow.suits_tapes and kernels.available()):
        return
    readers, roots = flow.readers(), flow.roots()
    needed = {value: flow.size(value) for value in (*readers, *roots)}
    sizes = [sum([needed.get(value, 0) for value in node.writes]) for node in flow.nodes]
    recordable = [_is_recordable(flow, node) for node in flow.nodes]
    nodes = []
    for places in _runs(flow.nodes, sizes, recordable):
        run = [flow.nodes[place] for place in places]
        largest = max([sizes[places[0]], *[needed[value] for value in run[0].reads]])
        if recordable[places[0]] and (len(run) >= _LEAST_NODES or largest > _LARGE):
            written = [value for node in run for value in node.writes]
            writes = [v for v in written if v in roots or readers.get(v, [-1])[-1] > places[-1]]
            reads = dict.fromkeys(value for node in run for value in node.reads)
            inside = set(written)
            # It passes for the part that matters most to the order of updates.
            op = max(run, key=lambda node: node.definition.checks_values).op
            outside = tuple([value for value in reads if value not in inside])
            run = [Node(op, outside, tuple(writes), run[0].origin, tuple(run))]
        nodes += run
    flow.nodes = nodes


def _runs(
    nodes: Sequence[Node], sizes: Sequence[int], recordable: Sequence[bool]
) -> Iterator[range]:
    start = total = 0
    for place, node in enumerate(nodes):
        is_joined = all(recordable[at] and sizes[at] <= _LARGE for at in (start, place))
        is_joined &= node.is_gradient == nodes[start].is_gradient and total < _MOST_PER_RUN
        if place and not is_joined:
            yield range(start, place)
            start, total = place, 0
        total += sizes[place]
    yield range(start, len(nodes))


def _is_recordable(flow: Flow, node: Node) -> bool:
    """Images are left out: their memory is seldom in rows."""
    if node.definition.record is Operator.record or not flow.stores.keys().isdisjoint(node.writes):
        return False
    if not node.definition.__module__.startswith("paramreg."):
        return False  # A user's subclass inherits `record`, whatever its own kernel does.
    inputs = [flow.types[value] for value in node.reads]
    are_plain = all(kind.shape is not None and len(kind.shape) < 4 for kind in inputs)
    is_float = flow.types[node.writes[0]].dtype == FLOAT32
    return are_plain and is_float and bind(node.op).records(*inputs)
