"""Making a call of several steps all or nothing."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paramreg.model.net import Net


class Transaction:
    """If its block fails, drops what the block added to a net, its registry and `others`."""

    def __init__(self, net: "Net", *others: dict[str, Any]) -> None:
        self._net = net
        self._tables: tuple[dict[str, Any], ...] = (net.requested, net.input_types, *others)

    def __enter__(self) -> None:
        registry = self._net.registry
        self._mark = 0 if registry is None else registry.begin()
        self._length = len(self._net)
        self._sizes = list(map(len, self._tables))

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        net = self._net
        if net.registry is not None:
            net.registry.end(self._mark, keep=failure is None)
        if failure is not None:
            for table, size in zip(self._tables, self._sizes):
                while len(table) > size:
                    table.popitem()
            net.truncate(self._length)
