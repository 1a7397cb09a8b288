"""A module as `Values`, for checkpoints and `visit`."""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paramreg.arrays import FLOAT32, Array, raw_bytes, read_only, widened
from paramreg.checkpoints.files import Mapped, is_safetensors
from paramreg.errors import ParamregError, Site, listing, warn
from paramreg.registry import Parameter, Registry, Role
from paramreg.registry.derived import row_norms
from paramreg.registry.values import Loaded, Move, Snapshot, as_name
from paramreg.torch.libraries import unwrapped
from paramreg.torch.sharing import declarations, entries, in_model_names, meanings, numpy_dtype


class ModuleValues:
    """The tensors of a module's state dict. A module from `to_module` has its model's names."""

    def __init__(self, module: nn.Module) -> None:
        wrappers = nn.parallel.DistributedDataParallel, nn.DataParallel
        while "_orig_mod" in module._modules or isinstance(module, wrappers):
            module = module.get_submodule("module" if isinstance(module, wrappers) else "_orig_mod")
        self._module, self._all = module, entries(module)
        self._found = {
            unwrapped(name): entry
            for name, entry in self._all.items()
            if entry.key not in entry.module._non_persistent_buffers_set
        }
        self._links = meanings(self._found)
        declared = in_model_names(module, declarations(self._found, self._links, Site("", 0)))
        self._paths = {parameter.name: path for path, parameter in declared.items()}
        self.registry = Registry()
        for parameter in declared.values():
            self.registry.declare(parameter)
        #: The float32 values of an average that the module holds in fewer bits.
        self._masters: dict[str, Tensor] = vars(module).get("_paramreg_masters", {})

    def name_of(self, chosen: Any) -> str:
        """The name of one item of `params=`, which may be the tensor itself."""
        if not isinstance(chosen, Tensor):
            return as_name(chosen)
        for name in self._paths:
            if self._tensor(name) is chosen:
                return name
        raise ParamregError("params= holds a tensor that is not one of the module's.")

    def _tensor(self, name: str) -> Tensor:
        return self._found[self._paths[name]].tensor

    def _precise(self, name: str) -> Tensor:
        """A tensor in float32, where its master still rounds to it."""
        tensor, master = self._tensor(name).detach(), self._masters.get(name)
        if tensor.is_meta:
            raise ParamregError(f"{name!r} is on the meta device, so it has no value.")
        if master is None or master.shape != tensor.shape:
            return tensor
        master = master.to(tensor.device)
        return torch.where(master.to(tensor.dtype) == tensor, master, tensor)

    def snapshot(self) -> Snapshot:
        """See `Values`. An array may share the tensor's memory, and then follows its updates."""

        def read(name: str) -> Array:
            return _array(
                name, self._precise(owners[name]).float() if name in owners else self._tensor(name)
            )

        def read_precise(name: str) -> Array:
            return _array(name, self._precise(name))

        blobs, is_part = dict(self.registry.blobs), "_paramreg_names" in vars(self._module)
        owners = {f"{name}_fp32": name for name in self._masters if name in blobs}
        for master, name in owners.items():
            blobs[master] = Parameter(
                master, blobs[name].shape, FLOAT32, role=Role.MASTER, owner=name
            )
        return Snapshot(
            blobs,
            read,
            read_precise,
            read_native=self._precise,
            is_part=is_part,
            left_out=self._left_out,
        )

    def _left_out(self) -> list[str]:
        known = {*self._found, *self._all}
        return [name for name in self._module.state_dict(keep_vars=True) if name not in known]

    def optimizers(self) -> dict[str, str]:
        """See `Values`. A torch optimizer keeps its own state."""
        return {}

    def restore(self, loaded: Loaded) -> None:
        """See `Values`. A tensor on `meta` is made once, and given to all its names."""
        arrays = dict(loaded.arrays)
        for name in loaded.fresh:  # Only `to_module` makes adapters. These are the neutral values.
            owner = self.registry[name].owner or ""
            if name.endswith("_lora_b"):
                arrays[name] = np.zeros(self._tensor(name).shape, np.float32)
            elif name == f"{owner}_g":
                arrays[name] = row_norms(widened(arrays[owner]))
        made, writable = {}, _Writable()
        for name, array in arrays.items():
            old = self._tensor(name)
            _require_plain(name, old)
            if old.is_meta:
                made[name] = as_tensor(writable(array)).to(old.dtype)
            elif old.is_sparse or (0 in old.stride() and old.numel() > 1):  # It takes no copy.
                dense = as_tensor(np.array(array)).to(old.device, old.dtype)
                made[name] = dense.to_sparse() if old.is_sparse else dense
        with torch.no_grad():
            for name in arrays.keys() - made.keys():
                self._tensor(name).copy_(as_tensor(writable(arrays[name])))
        self._materialize(made)
        for name in arrays:
            self._masters.pop(name, None)
            if master := loaded.pending.entries.get(f"{name}_fp32"):
                self._keep_master(name, as_tensor(np.array(master.value)))

    def _materialize(self, made: dict[str, Tensor]) -> None:
        if not made:
            return
        tensors = {}
        for name, data in made.items():
            old = self._tensor(name)
            is_parameter = isinstance(old, nn.Parameter)
            tensors[id(old)] = nn.Parameter(data, old.requires_grad) if is_parameter else data
        lost = []
        for name, (holder, key, tensor, is_buffer, _) in self._all.items():
            if key == "num_batches_tracked" and tensor.is_meta:
                tensors.setdefault(id(tensor), torch.zeros_like(tensor, device="cpu"))
            if id(tensor) in tensors and getattr(holder, key) is not tensors[id(tensor)]:
                setattr(holder, key, tensors[id(tensor)])
            elif is_buffer and getattr(holder, key).is_meta:
                lost.append(name)
        if lost:
            warn(
                f"No file holds the buffers {listing(lost)}, so they are still on the meta device. "
                "Give them their values, or build the module with only its parameters on meta, as "
                "accelerate's init_empty_weights does."
            )

    def _keep_master(self, name: str, master: Tensor) -> None:
        self._masters[name] = master
        vars(self._module)["_paramreg_masters"] = self._masters

    @torch.no_grad()
    def blend(self, read: Callable[[str], Array], moves: Sequence[Move]) -> None:
        """See `Values`. It computes on each tensor's own device, and narrow floats in float32."""
        for move in moves:
            if self._tensor(move.name).is_meta:
                raise ParamregError(
                    f"{move.name!r} is on the meta device. Load a checkpoint first."
                )
        for name, source, decay in moves:
            target, value = self._tensor(name), getattr(read, "native", read)(source)
            value = value if isinstance(value, Tensor) else as_tensor(np.array(value))
            if decay:
                is_narrow, old = target.element_size() < 4, self._precise(name)
                old = old.float() if is_narrow else old
                value = value.to(old.device, old.dtype)
                value = torch.where(old == value, old, old.lerp(value, 1 - decay))
                if is_narrow:
                    self._keep_master(name, value)
            else:
                self._masters.pop(name, None)
            target.copy_(value)


class _Writable:
    """Makes arrays writable. A part of a safetensors file is copied only where it is written.

    Other files are copied at once, since `torch.save` and others overwrite them in place.
    """

    def __init__(self) -> None:
        #: Per file: its second mapping, and the starts and ends of what was given out, in order.
        self._files: dict[Mapped, tuple[Any, list[int]]] = {}

    def __call__(self, array: Array) -> Array:
        whole = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        file = getattr(whole.base, "obj", None)
        if isinstance(file, Mapped) and is_safetensors(file) and array.flags.c_contiguous:
            if file not in self._files:
                self._files[file] = file.again(), []
            data, taken = self._files[file]
            start = array.ctypes.data - np.frombuffer(file, np.uint8).ctypes.data
            place = bisect.bisect(taken, start)
            is_free = place % 2 == 0 and all(
                start + array.nbytes <= x for x in taken[place : place + 1]
            )
            if data is not None and array.size and is_free:
                taken[place:place] = start, start + array.nbytes
                return np.frombuffer(data, array.dtype, array.size, start).reshape(array.shape)
        return np.array(array, order="C")


def _require_plain(name: str, tensor: Tensor) -> None:
    if hasattr(tensor, "device_mesh"):
        raise ParamregError(
            f"{name!r} is sharded over ranks. Use torch.distributed.checkpoint, or save and load "
            "the module before it is sharded."
        )


def _array(name: str, tensor: Tensor) -> Array:
    """A tensor as an array. It goes as bytes, since numpy gets no bfloat16 from PyTorch."""
    _require_plain(name, tensor)
    if tensor.is_meta:
        raise ParamregError(f"{name!r} is on the meta device, so it has no value.")
    data = tensor.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return read_only(data.view(numpy_dtype(tensor.dtype)).reshape(tensor.shape))


def as_tensor(array: Array) -> Tensor:
    """A tensor on the memory of a writable array."""
    dtype, data = getattr(torch, array.dtype.name), raw_bytes(array)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    return torch.from_numpy(data).view(dtype).reshape(array.shape)
