"""Caffe2 loads more operators from shared libraries. Here all operators are built in."""


def InitOpsLibrary(name: str, trigger_lazy: bool = True) -> None:
    """Do nothing. An operator that is missing is reported where it is used."""
