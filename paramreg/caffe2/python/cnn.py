"""The older model helper, whose methods are the helpers of `brew`."""

from typing import Any

from paramreg.caffe2.errors import Caffe2ValueError
from paramreg.caffe2.python import brew, muji
from paramreg.caffe2.python.helpers.common import Helper
from paramreg.caffe2.python.model_helper import ModelHelper
from paramreg.caffe2.python.modeling.initializers import Fill

_CONV = "order use_cudnn cudnn_exhaustive_search ws_nbytes_limit"


def _method(helper: str, settings: str = "") -> Helper:
    """A method that calls a helper with these attributes of the model, as they are by then."""

    def method(self: "CNNModelHelper", *args: Any, **kwargs: Any) -> Any:
        current = {name: getattr(self, name) for name in settings.split()}
        return getattr(brew, helper)(self, *args, **{**current, **kwargs})

    method.__doc__ = f"`brew.{helper}` on this model."
    return method


class CNNModelHelper(ModelHelper):
    """A `ModelHelper` on which `Conv`, `FC` and the like also create their parameters."""

    def __init__(
        self,
        order: str = "NCHW",
        name: str | None = None,
        use_cudnn: bool = True,
        cudnn_exhaustive_search: bool = False,
        ws_nbytes_limit: int | None = None,
        init_params: bool = True,
        skip_sparse_optim: bool = False,
        param_model: ModelHelper | None = None,
    ) -> None:
        if order not in ("NCHW", "NHWC"):
            raise Caffe2ValueError(f"The order is 'NCHW' or 'NHWC', not {order!r}.")
        super().__init__(name or "CNN", init_params, True, skip_sparse_optim, param_model)
        self.order = order
        self.use_cudnn = use_cudnn
        self.cudnn_exhaustive_search = cudnn_exhaustive_search
        self.ws_nbytes_limit = ws_nbytes_limit
        self.arg_scope.update(
            order=order, use_cudnn=use_cudnn, cudnn_exhaustive_search=cudnn_exhaustive_search
        )
        if ws_nbytes_limit:
            self.arg_scope["ws_nbytes_limit"] = ws_nbytes_limit

    Accuracy = _method("accuracy")
    AddWeightDecay = _method("add_weight_decay")
    AveragePool = _method("average_pool", "order use_cudnn")
    Concat = DepthConcat = _method("concat", "order")
    Conv = _method("conv", _CONV)
    ConvNd = _method("conv_nd", _CONV)
    ConvTranspose = _method("conv_transpose", _CONV)
    Dropout = _method("dropout", "order use_cudnn")
    FC = _method("fc")
    FC_Decomp = _method("fc_decomp")
    FC_Prune = _method("fc_prune")
    FC_Sparse = _method("fc_sparse")
    GroupConv = _method("group_conv", _CONV)
    GroupConv_Deprecated = _method("group_conv_deprecated", _CONV)
    ImageInput = _method("image_input")
    InstanceNorm = _method("instance_norm", "order")
    Iter = _method("iter")
    LRN = _method("lrn", "order use_cudnn")
    MaxPool = _method("max_pool", "order use_cudnn")
    MaxPoolWithIndex = _method("max_pool_with_index")
    PackedFC = _method("packed_fc")
    PRelu = _method("prelu")
    Relu = _method("relu", "order use_cudnn")
    Softmax = _method("softmax", "use_cudnn")
    SpatialBN = _method("spatial_bn", "order")
    SpatialGN = _method("spatial_gn", "order")
    Sum = _method("sum")
    Transpose = _method("transpose", "use_cudnn")
    VideoInput = _method("video_input")

    @property
    def XavierInit(self) -> Fill:
        """Uniform values, scaled by the fan-in."""
        return "XavierFill", {}

    @property
    def MSRAInit(self) -> Fill:
        """Normal values, scaled by the fan-out."""
        return "MSRAFill", {}

    @property
    def ZeroInit(self) -> Fill:
        """Zeros."""
        return "ConstantFill", {}

    def ConstantInit(self, value: float) -> Fill:
        """One value everywhere."""
        return "ConstantFill", {"value": value}

    @property
    def CPU(self) -> Any:
        """The `DeviceOption` of the CPU."""
        return muji.OnCPU()

    @property
    def GPU(self) -> Any:
        """The `DeviceOption` of the first GPU."""
        return muji.OnGPU(0)
