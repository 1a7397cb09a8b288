"""A net, its init net, and the parameters between them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from paramreg.caffe2.errors import (
    Caffe2AssertionError,
    Caffe2RuntimeError,
    Caffe2TypeError,
    require,
)
from paramreg.caffe2.python import core, scope
from paramreg.caffe2.python._declarations import declare, first_value, request_again
from paramreg.caffe2.python._extract import ExtractPredictorNet
from paramreg.caffe2.python.modeling.parameter_info import ParameterInfo, ParameterTags, dimensions
from paramreg.caffe2.python.modeling.parameter_sharing import (
    Caffe2SharingError,
    parameter_sharing_context,
)
from paramreg.caffe2.python.optimizer_context import DEFAULT_OPTIM, OptimizerContext
from paramreg.errors import UnknownOperatorError, call_site, listing
from paramreg.ops import lookup
from paramreg.registry import Registry, Request, Step
from paramreg.registry.parameter import conflict

__all__ = ["ExtractPredictorNet", "ModelHelper"]

_COLLECTIONS = (tuple, list, set, frozenset)
_INIT_MARK = "/param_init_net"


def _as_tags(tags: Any) -> tuple[str, ...]:
    return tuple(tags) if isinstance(tags, _COLLECTIONS) else (tags,) if tags else ()


def _in_scope(params: list[Any], namescope: str | None) -> list[Any]:
    prefix = scope.CurrentNameScope() if namescope is None else namescope
    if prefix and not prefix.endswith("/"):
        prefix += "/"
    return [param for param in params if str(param).startswith(prefix)]


class ModelHelper:
    """Builds `net`, and in `param_init_net` the operators that initialize its parameters.

    Operators are methods. `registry` declares the parameters, with their aliases and source
    lines. With `param_model`, two models have the same registry and init net, and each has its
    own gradients.
    """

    def __init__(
        self,
        name: str | None = None,
        init_params: bool = True,
        allow_not_known_ops: bool = True,
        skip_sparse_optim: bool = False,
        param_model: "ModelHelper | None" = None,
        arg_scope: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name or "model"
        self.net = core.Net(self.name)
        source = param_model
        self.param_init_net: core.Net = (
            source.param_init_net if source else core.Net(self.name + "_init")
        )
        self.params: list[Any] = source.params if source else []
        self.param_to_grad: dict[Any, Any] = source.param_to_grad if source else {}
        self._computed_params: list[Any] = source._computed_params if source else []
        self._parameters_info: dict[Any, ParameterInfo] = source._parameters_info if source else {}
        self.registry: Registry = source.registry if source else Registry()
        #: What this model, and no other, sets gradients on.
        self._own_info: dict[str, ParameterInfo] = {}
        self.weights: list[Any] = []
        self.biases: list[Any] = []
        self._devices: list[int] = []
        self.gradient_ops_added = False
        self.init_params = init_params
        self.allow_not_known_ops = allow_not_known_ops
        self.skip_sparse_optim = skip_sparse_optim
        self._arg_scope = {"order": "NCHW", "use_cudnn": True, "cudnn_exhaustive_search": False}
        self._arg_scope.update(arg_scope or {})

    @property
    def arg_scope(self) -> dict[str, Any]:
        """The default arguments of every helper that takes them."""
        return self._arg_scope

    def get_name(self) -> str:
        """The model's name."""
        return self.name

    def create_param(
        self, param_name: Any, shape: Any, initializer: Any, tags: Any = None
    ) -> core.BlobReference:
        """The parameter that a name means under the current scope and rules, created if new.

        A `BlobReference` is a full name, to which no rule applies.
        """
        steps: tuple[Step, ...] = ()
        if isinstance(param_name, core.BlobReference):
            asked = str(param_name)
        elif isinstance(param_name, str):
            asked, steps = parameter_sharing_context.resolve(param_name)
        else:
            raise Caffe2TypeError(f"A parameter's name is a string or a blob, not {param_name!r}.")
        name, tags = steps[-1].result if steps else asked, _as_tags(tags)
        info = self._parameters_info.get(name)
        if info is None:
            info = self._create(name, shape, initializer, tags)
            first = first_value(name, info, self.param_init_net.made_by)
            declare(self.registry, asked, steps, tags, first)
            self.AddParameter(info.blob, tags)
            return info.blob
        if info.shape is not None and info.shape != shape:
            old, new = dimensions(info.shape), None if shape is None else dimensions(shape)
            if old != new:
                request = Request(asked, steps, call_site(), ())
                error = conflict(self.registry[name], request, "shapes", old, new)
                raise Caffe2SharingError(str(error))
        request_again(self.registry, name, asked, steps, tags)
        return info.blob

    def _create(
        self, name: str, shape: Any, initializer: Any, tags: tuple[str, ...]
    ) -> ParameterInfo:
        if not hasattr(initializer, "create_param"):
            raise Caffe2TypeError(
                f"{name!r} needs something like Initializer('XavierFill'), not {initializer!r}."
            )
        info: ParameterInfo = initializer.create_param(
            param_name=core.BlobReference(name), init_net=self.param_init_net, shape=shape
        )
        if info.param_id is None:
            info.param_id = len(self._parameters_info)
        if (context := OptimizerContext.innermost()) and info.optimizer is None:
            optimizers = context.optimizers
            chosen = (optimizers[tag] for tag in (*tags, DEFAULT_OPTIM) if tag in optimizers)
            info.optimizer = next(chosen, None)
        self._parameters_info[name] = self._own_info[name] = info
        return info

    def AddParameter(self, param: core.BlobReference, tags: Any = None) -> None:
        """List a blob that exists already as a parameter."""
        if not isinstance(param, core.BlobReference):
            raise Caffe2AssertionError(f"A parameter is a BlobReference, not {param!r}.")
        tags = _as_tags(tags)
        self._declare(param, tags)
        is_computed = ParameterTags.COMPUTED_PARAM in tags
        (self._computed_params if is_computed else self.params).append(param)
        if ParameterTags.WEIGHT in tags:
            self.weights.append(param)
        if ParameterTags.BIAS in tags:
            self.biases.append(param)

    def _declare(self, param: core.BlobReference, tags: tuple[str, ...] = ()) -> None:
        """Give the registry a parameter that did not come from `create_param`."""
        if (name := str(param)) not in self.registry.blobs:
            declare(
                self.registry, name, (), tags, first_value(name, None, self.param_init_net.made_by)
            )

    def get_param_info(self, param: Any) -> ParameterInfo | None:
        """What is known of a parameter, with this model's gradient."""
        name = str(param)
        if name not in self._own_info and name in self._parameters_info:
            shared = self._parameters_info[name]
            self._own_info[name] = shared.with_grad(self.param_to_grad.get(name))
        return self._own_info.get(name)

    def GetParams(self, namescope: str | None = None, top_scope: bool = False) -> list[Any]:
        """The trainable parameters in a scope, by default the current one."""
        return _in_scope(self.params, namescope)

    def GetComputedParams(self, namescope: str | None = None) -> list[Any]:
        """The parameters in a scope that are not trained, such as running means."""
        return _in_scope(self._computed_params, namescope)

    def GetAllParams(self, namescope: str | None = None) -> list[Any]:
        """The trainable parameters in a scope, then the computed ones."""
        return self.GetParams(namescope) + self.GetComputedParams(namescope)

    def _Validate(self) -> list[str]:
        return sorted(name for name, count in Counter(map(str, self.params)).items() if count > 1)

    def Validate(self) -> None:
        """Refuse a parameter that is listed twice, since it would be updated twice."""
        twice = self._Validate()
        require(not twice, f"These parameters are listed more than once: {listing(twice)}.")

    def AddGradientOperators(self, *args: Any, **kwargs: Any) -> Any:
        """Append the backward pass to `net`, and return each blob's gradient."""
        if self.gradient_ops_added:
            raise Caffe2RuntimeError(f"The model {self.name!r} already has gradient operators.")
        self.Validate()
        self.grad_map: dict[Any, Any] = self.net.AddGradientOperators(*args, **kwargs)
        self.gradient_ops_added = True
        self.param_to_grad = self.get_param_to_grad(self.params)
        for param in self.param_to_grad:
            self._described(param)
        for name, info in self._own_info.items():
            info.grad = self.param_to_grad.get(name)
        return self.grad_map

    def _described(self, param: Any) -> ParameterInfo:
        """A parameter's info, made now if it did not come from `create_param`."""
        info = self.get_param_info(param)
        if info is None:
            blob = param if isinstance(param, core.BlobReference) else core.BlobReference(param)
            self._declare(blob)
            info = ParameterInfo(len(self._parameters_info), blob)
            self._parameters_info[info.name] = self._own_info[info.name] = info
        return info

    def _require_gradients(self) -> None:
        if not self.gradient_ops_added:
            raise Caffe2RuntimeError(f"Call AddGradientOperators on the model {self.name!r} first.")

    def get_param_to_grad(self, params: Iterable[Any]) -> dict[Any, Any]:
        """The gradients of those of `params` that have one."""
        self._require_gradients()
        return {p: self.grad_map[str(p)] for p in params if str(p) in self.grad_map}

    def GetOptimizationParamInfo(self, params: Iterable[Any] | None = None) -> list[ParameterInfo]:
        """The parameters that an optimizer updates: those of `params`, or all, with a gradient."""
        self._require_gradients()
        infos = []
        chosen = self.param_to_grad if params is None else self.get_param_to_grad(params)
        for param, grad in chosen.items():
            info = self._described(param)
            if info.grad is None:
                info.grad = grad
            if not (self.skip_sparse_optim and isinstance(grad, core.GradientSlice)):
                infos.append(info)
        return infos

    def Proto(self) -> Any:
        """The `NetDef` of `net`."""
        return self.net.Proto()

    def InitProto(self) -> Any:
        """The `NetDef` of `param_init_net`."""
        return self.param_init_net.Proto()

    def RunAllOnGPU(self, *args: Any, **kwargs: Any) -> None:
        """Mark both nets for a GPU. They still run on the CPU."""
        self.param_init_net.RunAllOnGPU(*args, **kwargs)
        self.net.RunAllOnGPU(*args, **kwargs)

    def GetDevices(self) -> list[int]:
        """The devices that `data_parallel_model` gave this model."""
        require(self._devices, f"The model {self.name!r} has no devices: call Parallelize first.")
        return self._devices

    def CreateDB(self, blob_out: Any, db: str, db_type: str, **kwargs: Any) -> Any:
        """Open a database in the init net."""
        return self.param_init_net.CreateDB([], blob_out, db=db, db_type=db_type, **kwargs)

    def TensorProtosDBInput(
        self, unused_blob_in: Any, blob_out: Any, batch_size: int, db: str, db_type: str
    ) -> Any:
        """Open a database, and read one batch from it in each run."""
        require(not unused_blob_in, "To read from a reader, call model.net.TensorProtosDBInput.")
        reader = self.CreateDB(f"dbreader_{db}", db, db_type)
        return self.net.TensorProtosDBInput(reader, blob_out, batch_size=batch_size)

    def GetCompleteNet(self) -> core.Net:
        """Both nets as one, which `ConstructInitTrainNetfromNet` can split again."""
        complete = self.param_init_net.Clone(self.name + "_complete_net")
        for op in complete.Proto().op:
            op.debug_info += _INIT_MARK
        complete.AppendNet(self.net)
        if self.Proto().HasField("type"):
            complete.Proto().type = self.Proto().type
        return complete

    def ConstructInitTrainNetfromNet(self, net: core.Net) -> None:
        """Replace both nets with the halves of what `GetCompleteNet` gave."""
        marks = [op.debug_info.endswith(_INIT_MARK) for op in net.Proto().op]
        self.param_init_net, self.net = (
            net.Clone(
                f"{net.Name()}/generated_{name}",
                op_id_mask=[index for index, mark in enumerate(marks) if mark == is_init],
                update_external_list=True,
            )
            for name, is_init in (("param_init_net", True), ("net", False))
        )

    def __getattr__(self, op_type: str) -> Any:
        if not op_type[:1].isupper():
            raise UnknownOperatorError(f"{type(self).__name__} has no attribute {op_type!r}.")
        add_operator = getattr(self.net, op_type)
        if not self.allow_not_known_ops and _takes_parameters(op_type):
            raise UnknownOperatorError(
                f"{op_type} takes parameters, which this model would not know of. Use brew, "
                f"model.net.{op_type} or allow_not_known_ops=True."
            )
        return add_operator


def _takes_parameters(op_type: str) -> bool:
    return any(slot.role == "bias" for slot in lookup(op_type).signature()[0])
