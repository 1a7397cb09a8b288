"""Choosing between BLAS and the compiled products, for a whole net."""

from paramreg.passes.flow import Flow

#: A matrix of this many elements is beyond the cache, where BLAS does about as well.
_BULK = 1 << 20
_PRODUCTS = ("FC", "MatMul", "BatchMatMul", "Conv")


def suits_blas(flow: Flow) -> bool:
    """Whether all of a net's products are of large matrices, so that numba would gain little.

    It takes 120 MiB and a second to load. A net's products all go one way, since the threads of
    each kind would spin on the cores that the others need.
    """
    products = [node for node in flow.nodes if node.op.type.startswith(_PRODUCTS)]
    return bool(products) and all(
        not node.op.type.startswith("Conv")
        and any(flow.size(value) >= _BULK for value in node.reads)
        for node in products
    )
