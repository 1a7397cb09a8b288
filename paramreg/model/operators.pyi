# `make docs` writes this file from the operators' definitions. Python never imports it.
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, overload

from numpy.typing import NDArray

from paramreg.model.blob import BlobReference

Blobs: TypeAlias = str | Sequence[str]
Outputs: TypeAlias = Blobs | int | None
Flag: TypeAlias = bool | int
Ints: TypeAlias = int | Sequence[int] | NDArray[Any]
Floats: TypeAlias = float | Sequence[float] | NDArray[Any]

class Operators:
    def Abs(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The absolute value. Inputs: X. Outputs: Y."""
    AbsGradient: Callable[..., Any]
    def Accuracy(self, inputs: Blobs, outputs: Outputs = None, *, top_k: int = 1) -> BlobReference:
        """The share of examples whose label is among the `top_k` scores. Earlier classes win ties. Inputs: scores, labels. Outputs: accuracy."""
    def Acos(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The inverse cosine. Inputs: X. Outputs: Y."""
    AcosGradient: Callable[..., Any]
    def Adadelta(self, inputs: Blobs, outputs: Outputs = None, *, epsilon: float = 1e-05, decay: float = 0.95) -> Any:
        """Adds lr·grad, times the ratio of the root mean squares of past steps and gradients. Inputs: param, moment, moment_delta, grad, lr. Outputs: param, moment, moment_delta."""
    def Adagrad(self, inputs: Blobs, outputs: Outputs = None, *, epsilon: float = 1e-05, decay: float = 1.0, weight_decay: float = 0.0) -> Any:
        """Adds grad² to decay·moment, then lr·grad / (√moment + epsilon) to the parameter. Inputs: param, moment, grad, lr. Outputs: param, moment, [effective_lr], [step]."""
    def Adam(self, inputs: Blobs, outputs: Outputs = None, *, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-05) -> Any:
        """Caffe2's Adam at step iter + 1. It adds the step, so lr is negative. Inputs: param, moment_1, moment_2, grad, lr, iter. Outputs: param, moment_1, moment_2, [step]."""
    def AdamUpdate(self, inputs: Blobs, outputs: Outputs = None, *, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-08) -> Any:
        """PyTorch's Adam. `step` counts this step too; with max_exp_avg_sq it is AMSGrad. Inputs: param, exp_avg, exp_avg_sq, grad, lr, step, [max_exp_avg_sq]. Outputs: param, exp_avg, exp_avg_sq, [max_exp_avg_sq]."""
    def Add(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = -1, axis_str: str = '', order: str = 'NCHW', broadcast: Flag = False) -> BlobReference:
        """A + B. Inputs: A, B. Outputs: C."""
    AddGradient: Callable[..., Any]
    def AffineChannel(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', is_learnable: Flag = False) -> BlobReference:
        """X·scale + bias per channel. The scale and bias get gradients only if `is_learnable`. Inputs: X, scale, bias. Outputs: Y."""
    AffineChannelGradient: Callable[..., Any]
    def Alias(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X under another name, like Copy. Inputs: X. Outputs: Y."""
    def AliasWithName(self, inputs: Blobs, outputs: Outputs = None, *, name: str = '', is_backward: Flag = False) -> BlobReference:
        """X, like Copy. Tracing tools label it with the arguments, which change nothing. Inputs: X. Outputs: Y."""
    def And(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = -1, axis_str: str = '', order: str = 'NCHW', broadcast: Flag = False) -> BlobReference:
        """Whether both A and B hold. Inputs: A, B. Outputs: C."""
    def ArgMax(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = -1, keepdims: Flag = True) -> BlobReference:
        """The position of the first maximum along `axis`. Inputs: X. Outputs: Y."""
    def ArgMin(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = -1, keepdims: Flag = True) -> BlobReference:
        """The position of the first minimum along `axis`. Inputs: X. Outputs: Y."""
    def Asin(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The inverse sine. Inputs: X. Outputs: Y."""
    AsinGradient: Callable[..., Any]
    def Assert(self, inputs: Blobs, outputs: Outputs = None, *, error_msg: str = '') -> Any:
        """Stops the run, with `error_msg`, if any element of X is false or zero. Inputs: X. Outputs: none."""
    def Atan(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The inverse tangent. Inputs: X. Outputs: Y."""
    AtanGradient: Callable[..., Any]
    def AtomicIter(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """`iter` plus one. Inputs: mutex, iter. Outputs: iter."""
    def AveragePool(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', pad: int | None = None, pad_t: int | None = None, pad_l: int | None = None, pad_b: int | None = None, pad_r: int | None = None, pads: Ints = (), kernel: int | None = None, kernel_h: int | None = None, kernel_w: int | None = None, kernels: Ints = (), stride: int | None = None, stride_h: int | None = None, stride_w: int | None = None, strides: Ints = (), legacy_pad: Literal[0, 1, 2, 3] = 0, dilation: int | None = None, dilation_h: int | None = None, dilation_w: int | None = None, dilations: Ints = (), global_pooling: Flag = False, count_include_pad: Flag = False) -> BlobReference:
        """The mean of each window. Padding is left out of it, unless `count_include_pad` is set. Inputs: X. Outputs: Y."""
    def AveragePool1D(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', pad: int | None = None, pad_t: int | None = None, pad_l: int | None = None, pad_b: int | None = None, pad_r: int | None = None, pads: Ints = (), kernel: int | None = None, kernel_h: int | None = None, kernel_w: int | None = None, kernels: Ints = (), stride: int | None = None, stride_h: int | None = None, stride_w: int | None = None, strides: Ints = (), legacy_pad: Literal[0, 1, 2, 3] = 0, dilation: int | None = None, dilation_h: int | None = None, dilation_w: int | None = None, dilations: Ints = (), global_pooling: Flag = False, count_include_pad: Flag = False) -> BlobReference:
        """AveragePool in 1-D. Inputs: X. Outputs: Y."""
    AveragePool1DGradient: Callable[..., Any]
    def AveragePool2D(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', pad: int | None = None, pad_t: int | None = None, pad_l: int | None = None, pad_b: int | None = None, pad_r: int | None = None, pads: Ints = (), kernel: int | None = None, kernel_h: int | None = None, kernel_w: int | None = None, kernels: Ints = (), stride: int | None = None, stride_h: int | None = None, stride_w: int | None = None, strides: Ints = (), legacy_pad: Literal[0, 1, 2, 3] = 0, dilation: int | None = None, dilation_h: int | None = None, dilation_w: int | None = None, dilations: Ints = (), global_pooling: Flag = False, count_include_pad: Flag = False) -> BlobReference:
        """AveragePool in 2-D. Inputs: X. Outputs: Y."""
    AveragePool2DGradient: Callable[..., Any]
    def AveragePool3D(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', pad: int | None = None, pad_t: int | None = None, pad_l: int | None = None, pad_b: int | None = None, pad_r: int | None = None, pads: Ints = (), kernel: int | None = None, kernel_h: int | None = None, kernel_w: int | None = None, kernels: Ints = (), stride: int | None = None, stride_h: int | None = None, stride_w: int | None = None, strides: Ints = (), legacy_pad: Literal[0, 1, 2, 3] = 0, dilation: int | None = None, dilation_h: int | None = None, dilation_w: int | None = None, dilations: Ints = (), global_pooling: Flag = False, count_include_pad: Flag = False) -> BlobReference:
        """AveragePool in 3-D. Inputs: X. Outputs: Y."""
    AveragePool3DGradient: Callable[..., Any]
    AveragePoolGradient: Callable[..., Any]
    def AveragedLoss(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The mean of all elements, as a scalar. That of no elements is 0. Inputs: X. Outputs: Y."""
    AveragedLossGradient: Callable[..., Any]
    @overload
    def BBoxTransform(self, inputs: Blobs, outputs: str | None = None, *, legacy_plus_one: Flag = True, correct_transform_coords: Flag = True, angle_bound_on: Flag = True, angle_bound_lo: int = -90, angle_bound_hi: int = 90, clip_angle_thresh: float = 1.0, weights: Floats = (1.0, 1.0, 1.0, 1.0), apply_scale: Flag = True, rotated: Flag = False) -> BlobReference:
        """Each RoI, moved by the deltas of each class and clipped; and how many each image has. The boxes are in the image before its scaling, unless `apply_scale`. Inputs: RoIs, deltas, im_info. Outputs: boxes, [batch_splits]."""
    @overload
    def BBoxTransform(self, inputs: Blobs, outputs: Outputs = ..., *, legacy_plus_one: Flag = True, correct_transform_coords: Flag = True, angle_bound_on: Flag = True, angle_bound_lo: int = -90, angle_bound_hi: int = 90, clip_angle_thresh: float = 1.0, weights: Floats = (1.0, 1.0, 1.0, 1.0), apply_scale: Flag = True, rotated: Flag = False) -> Any:
        """Each RoI, moved by the deltas of each class and clipped; and how many each image has. The boxes are in the image before its scaling, unless `apply_scale`. Inputs: RoIs, deltas, im_info. Outputs: boxes, [batch_splits]."""
    def BatchGather(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = 0, match_outer: Literal[0] = 0) -> BlobReference:
        """The entries of `data` at `indices` along its second axis. Inputs: data, indices. Outputs: Y."""
    BatchGatherGradient: Callable[..., Any]
    def BatchMatMul(self, inputs: Blobs, outputs: Outputs = None, *, trans_a: Flag = False, trans_b: Flag = False, broadcast: Flag = False) -> BlobReference:
        """Matrix products over leading batch axes, which broadcast if `broadcast` is set. Inputs: A, B. Outputs: Y."""
    def BatchPermutation(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The rows of X in the order that `indices` lists. Inputs: X, indices. Outputs: Y."""
    BatchPermutationGradient: Callable[..., Any]
    @overload
    def BoxWithNMSLimit(self, inputs: Blobs, outputs: None = None, *, legacy_plus_one: Flag = True, score_thresh: float = 0.05, nms: float = 0.3, detections_per_im: int = 100, soft_nms_enabled: Flag = False, soft_nms_method: Literal['linear', 'gaussian'] = 'linear', soft_nms_sigma: float = 0.5, soft_nms_min_score_thres: float = 0.001, cls_agnostic_bbox_reg: Flag = False, input_boxes_include_bg_cls: Flag = True, output_classes_include_bg_cls: Flag = True, rotated: Flag = False) -> tuple[BlobReference, BlobReference, BlobReference]:
        """Each image's best detections, class by class, after suppression within each class. `scores` has a column per class, and `boxes` four. The background is the first class, or the last one without `input_boxes_include_bg_cls`. `keeps` holds each detection's row within its image, and `keeps_size` counts them by image and class. Inputs: scores, boxes, [batch_splits]. Outputs: scores, boxes, classes, [batch_splits], [keeps], [keeps_size]."""
    @overload
    def BoxWithNMSLimit(self, inputs: Blobs, outputs: Outputs = ..., *, legacy_plus_one: Flag = True, score_thresh: float = 0.05, nms: float = 0.3, detections_per_im: int = 100, soft_nms_enabled: Flag = False, soft_nms_method: Literal['linear', 'gaussian'] = 'linear', soft_nms_sigma: float = 0.5, soft_nms_min_score_thres: float = 0.001, cls_agnostic_bbox_reg: Flag = False, input_boxes_include_bg_cls: Flag = True, output_classes_include_bg_cls: Flag = True, rotated: Flag = False) -> Any:
        """Each image's best detections, class by class, after suppression within each class. `scores` has a column per class, and `boxes` four. The background is the first class, or the last one without `input_boxes_include_bg_cls`. `keeps` holds each detection's row within its image, and `keeps_size` counts them by image and class. Inputs: scores, boxes, [batch_splits]. Outputs: scores, boxes, classes, [batch_splits], [keeps], [keeps_size]."""
    def Cast(self, inputs: Blobs, outputs: Outputs = None, *, to: Any = 1, from_type: Any = 1) -> BlobReference:
        """X in the dtype `to`. Floats are cut toward zero to make integers. Inputs: X. Outputs: Y."""
    def Cbrt(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The cube root. Inputs: X. Outputs: Y."""
    CbrtGradient: Callable[..., Any]
    def Ceil(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X rounded up. Inputs: X. Outputs: Y."""
    def ChannelShuffle(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', group: int = 1) -> BlobReference:
        """Interleaves `group` groups of channels. Inputs: X. Outputs: Y."""
    ChannelShuffleGradient: Callable[..., Any]
    def Checkpoint(self, inputs: Blobs, outputs: Outputs = None, *, absolute_path: Flag = False, db_type: str = '', db: str, strip_prefix: str = '', blob_name_overrides: str | Sequence[str] = (), chunk_size: int = -1, every: int = 1) -> Any:
        """Saves its inputs when `every` divides the first, which takes the place of '%d' in `db`. Inputs: iter, [any number of blobs]. Outputs: none."""
    def Clip(self, inputs: Blobs, outputs: Outputs = None, *, min: float = ..., max: float = ...) -> BlobReference:
        """X, limited to the range from `min` to `max`. Inputs: X. Outputs: Y."""
    ClipGradient: Callable[..., Any]
    def ClipTensorByScaling(self, inputs: Blobs, outputs: Outputs = None, *, threshold: float) -> BlobReference:
        """X, scaled by threshold / value if the value, usually a norm, is over the threshold. Inputs: X, value, [threshold_factor]. Outputs: Y."""
    def CollectAndDistributeFpnRpnProposals(self, inputs: Blobs, outputs: Outputs = None, *, legacy_plus_one: Flag = True, roi_min_level: int = 2, roi_max_level: int = 5, roi_canonical_scale: int = 224, roi_canonical_level: int = 4, rpn_min_level: int = 2, rpn_max_level: int = 6, rpn_post_nms_topN: int = 2000) -> Any:
        """CollectRpnProposals, and then DistributeFpnProposals. Inputs: one or more RoIs_then_scores. Outputs: RoIs, one or more level_RoIs, restore."""
    def CollectRpnProposals(self, inputs: Blobs, outputs: Outputs = None, *, legacy_plus_one: Flag = True, rpn_min_level: int = 2, rpn_max_level: int = 6, rpn_post_nms_topN: int = 2000) -> BlobReference:
        """The best of the RoIs that GenerateProposals gave at each level. Inputs: one or more RoIs_then_scores. Outputs: RoIs."""
    def ColwiseMax(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The maximum of each column of each matrix. Inputs: X. Outputs: Y."""
    ColwiseMaxGradient: Callable[..., Any]
    @overload
    def Concat(self, inputs: Blobs, outputs: str | None = None, *, axis: int = 1, order: Literal['NCHW', 'NHWC'] = 'NCHW', add_axis: Flag = False) -> BlobReference:
        """The inputs joined along `axis`, or stacked along a new one with `add_axis`. Inputs: one or more X. Outputs: Y, [split_info]."""
    @overload
    def Concat(self, inputs: Blobs, outputs: Outputs = ..., *, axis: int = 1, order: Literal['NCHW', 'NHWC'] = 'NCHW', add_axis: Flag = False) -> Any:
        """The inputs joined along `axis`, or stacked along a new one with `add_axis`. Inputs: one or more X. Outputs: Y, [split_info]."""
    def ConstantFill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False, value: Any = 0.0, dtype: Any = None) -> BlobReference:
        """One value everywhere, from `value` or a second input. An integer value gives int64. Inputs: [like], [value]. Outputs: Y."""
    def Conv(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', pad: int | None = None, pad_t: int | None = None, pad_l: int | None = None, pad_b: int | None = None, pad_r: int | None = None, pads: Ints = (), kernel: int | None = None, kernel_h: int | None = None, kernel_w: int | None = None, kernels: Ints = (), stride: int | None = None, stride_h: int | None = None, stride_w: int | None = None, strides: Ints = (), legacy_pad: Literal[0, 1, 2, 3] = 0, group: int = 1, no_bias: Flag = False, no_gradient_to_input: Flag = False, dilation: int | None = None, dilation_h: int | None = None, dilation_w: int | None = None, dilations: Ints = ()) -> BlobReference:
        """Convolution over any number of spatial axes. W is (out, in / group, *kernel) under NCHW. Inputs: X, W, [b]. Outputs: Y."""
    def Conv1D(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', pad: int | None = None, pad_t: int | None = None, pad_l: int | None = None, pad_b: int | None = None, pad_r: int | None = None, pads: Ints = (), kernel: int | None = None, kernel_h: int | None = None, kernel_w: int | None = None, kernels: Ints = (), stride: int | None = None, stride_h: int | None = None, stride_w: int | None = None, strides: Ints = (), legacy_pad: Literal[0, 1, 2, 3] = 0, group: int = 1, no_bias: Flag = False, no_gradient_to_input: Flag = False, dilation: int | None = None, dilation_h: int | None = None, dilation_w: int | None = None, dilations: Ints = ()) -> BlobReference:
        """Conv in 1-D. Inputs: X, W, [b]. Outputs: Y."""
    Conv1DGradient: Callable[..., Any]
    def Conv2D(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', pad: int | None = None, pad_t: int | None = None, pad_l: int | None = None, pad_b: int | None = None, pad_r: int | None = None, pads: Ints = (), kernel: int | None = None, kernel_h: int | None = None, kernel_w: int | None = None, kernels: Ints = (), stride: int | None = None, stride_h: int | None = None, stride_w: int | None = None, strides: Ints = (), legacy_pad: Literal[0, 1, 2, 3] = 0, group: int = 1, no_bias: Flag = False, no_gradient_to_input: Flag = False, dilation: int | None = None, dilation_h: int | None = None, dilation_w: int | None = None, dilations: Ints = ()) -> BlobReference:
        """Conv in 2-D. Inputs: X, W, [b]. Outputs: Y."""
    Conv2DGradient: Callable[..., Any]
    def Conv3D(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', pad: int | None = None, pad_t: int | None = None, pad_l: int | None = None, pad_b: int | None = None, pad_r: int | None = None, pads: Ints = (), kernel: int | None = None, kernel_h: int | None = None, kernel_w: int | None = None, kernels: Ints = (), stride: int | None = None, stride_h: int | None = None, stride_w: int | None = None, strides: Ints = (), legacy_pad: Literal[0, 1, 2, 3] = 0, group: int = 1, no_bias: Flag = False, no_gradient_to_input: Flag = False, dilation: int | None = None, dilation_h: int | None = None, dilation_w: int | None = None, dilations: Ints = ()) -> BlobReference:
        """Conv in 3-D. Inputs: X, W, [b]. Outputs: Y."""
    Conv3DGradient: Callable[..., Any]
    ConvGradient: Callable[..., Any]
    def ConvTranspose(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', pad: int | None = None, pad_t: int | None = None, pad_l: int | None = None, pad_b: int | None = None, pad_r: int | None = None, pads: Ints = (), kernel: int | None = None, kernel_h: int | None = None, kernel_w: int | None = None, kernels: Ints = (), stride: int | None = None, stride_h: int | None = None, stride_w: int | None = None, strides: Ints = (), legacy_pad: Literal[0, 1, 2, 3] = 0, group: int = 1, no_bias: Flag = False, no_gradient_to_input: Flag = False, adj: int | None = None, adj_h: int | None = None, adj_w: int | None = None, adjs: Ints = ()) -> BlobReference:
        """Transposed convolution. W is (in, out / group, *kernel) under NCHW. Inputs: X, W, [b]. Outputs: Y."""
    ConvTransposeGradient: Callable[..., Any]
    def Copy(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X under another name. Inputs: X. Outputs: Y."""
    def CopyCPUToGPU(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X, which stays on the CPU, so that nets written for a GPU run. Inputs: X. Outputs: Y."""
    def CopyFromCPUInput(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X, which stays on the CPU. Inputs: X. Outputs: Y."""
    def CopyGPUToCPU(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X, which is on the CPU already, so that nets written for a GPU run. Inputs: X. Outputs: Y."""
    def CopyOnDeviceLike(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X, whatever the second input. Caffe2 writes the gradient of Copy with it. Inputs: X, like. Outputs: Y."""
    def Cos(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The cosine. Inputs: X. Outputs: Y."""
    CosGradient: Callable[..., Any]
    def Cosh(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The hyperbolic cosine. Inputs: X. Outputs: Y."""
    CoshGradient: Callable[..., Any]
    def CosineEmbeddingCriterion(self, inputs: Blobs, outputs: Outputs = None, *, margin: float = 0.0) -> BlobReference:
        """1 − similarity where the label is 1, and max(0, similarity − margin) where it is −1. Inputs: similarity, labels. Outputs: Y."""
    CosineEmbeddingCriterionGradient: Callable[..., Any]
    def CosineSimilarity(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The cosine of the angle between X and Y, for each example. Inputs: X, Y. Outputs: Z."""
    CosineSimilarityGradient: Callable[..., Any]
    def CreateDB(self, inputs: Blobs = (), outputs: Outputs = None, *, db: str, db_type: str = 'leveldb', num_shards: int = 1, shard_id: int = 0) -> BlobReference:
        """A reader of the minidb or LMDB `db`: of every `num_shards`-th record from `shard_id` on. Inputs: none. Outputs: reader."""
    def CreateMutex(self, inputs: Blobs = (), outputs: Outputs = None) -> BlobReference:
        """The lock that AtomicIter takes. Inputs: none. Outputs: mutex."""
    def CreateScope(self, inputs: Blobs = (), outputs: Outputs = None) -> BlobReference:
        """An empty scope for Do. Inputs: none. Outputs: scope."""
    def CrossEntropy(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """For each example, −Σ labels·log X, where both hold probabilities. Inputs: X, labels. Outputs: Y."""
    CrossEntropyGradient: Callable[..., Any]
    def Cube(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X³. Inputs: X. Outputs: Y."""
    CubeGradient: Callable[..., Any]
    def DBExists(self, inputs: Blobs = (), outputs: Outputs = None, *, absolute_path: Flag = False, db_type: str = '', db_name: str) -> BlobReference:
        """Whether the database `db_name` exists. Inputs: none. Outputs: exists."""
    @overload
    def DepthConcat(self, inputs: Blobs, outputs: str | None = None, *, axis: int = 1, order: Literal['NCHW', 'NHWC'] = 'NCHW', add_axis: Flag = False) -> BlobReference:
        """An old name of Concat. Inputs: one or more X. Outputs: Y, [split_info]."""
    @overload
    def DepthConcat(self, inputs: Blobs, outputs: Outputs = ..., *, axis: int = 1, order: Literal['NCHW', 'NHWC'] = 'NCHW', add_axis: Flag = False) -> Any:
        """An old name of Concat. Inputs: one or more X. Outputs: Y, [split_info]."""
    def DepthSplit(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = 1, order: Literal['NCHW', 'NHWC'] = 'NCHW', add_axis: Flag = False, split: Ints = ()) -> Any:
        """An old name of Split. Inputs: X, [split]. Outputs: one or more Y."""
    def DiagonalFill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False, value: Any = 0.0, dtype: Any = None) -> BlobReference:
        """`value` on the diagonal and zeros elsewhere. Inputs: [like]. Outputs: Y."""
    def DistributeFpnProposals(self, inputs: Blobs, outputs: Outputs = None, *, legacy_plus_one: Flag = True, roi_min_level: int = 2, roi_max_level: int = 5, roi_canonical_scale: int = 224, roi_canonical_level: int = 4) -> Any:
        """The RoIs of each level, chosen by size; then the indices that restore their order. Inputs: RoIs. Outputs: one or more level_RoIs, restore."""
    def Div(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = -1, axis_str: str = '', order: str = 'NCHW', broadcast: Flag = False) -> BlobReference:
        """A / B. Quotients of integers round toward zero. Inputs: A, B. Outputs: C."""
    DivGradient: Callable[..., Any]
    def Do(self, inputs: Blobs, outputs: Outputs = None, *, net: Any, inner_blobs: str | Sequence[str] = (), outer_blobs_idx: Ints = (), copy_external_blobs: Flag = False, reuse_workspace: Flag = False) -> Any:
        """Runs `net` on blobs of its own, of which `inner_blobs` stand for its inputs and outputs. The last input and output is a scope. It keeps those blobs for a later Do that has `reuse_workspace` or is a gradient operator. Inputs: one or more blobs_and_scope. Outputs: one or more blobs_and_scope."""
    def DotProduct(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The sum of X·Y, for each example. Inputs: X, Y. Outputs: Z."""
    DotProductGradient: Callable[..., Any]
    @overload
    def Dropout(self, inputs: Blobs, outputs: str | None = None, *, ratio: float = 0.5, is_test: Flag = False) -> BlobReference:
        """Zeroes each element with probability `ratio` and scales up the rest, unless `is_test`. Inputs: X. Outputs: Y, [mask]."""
    @overload
    def Dropout(self, inputs: Blobs, outputs: Outputs = ..., *, ratio: float = 0.5, is_test: Flag = False) -> Any:
        """Zeroes each element with probability `ratio` and scales up the rest, unless `is_test`. Inputs: X. Outputs: Y, [mask]."""
    DropoutGrad: Callable[..., Any]
    def EQ(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = -1, axis_str: str = '', order: str = 'NCHW', broadcast: Flag = False) -> BlobReference:
        """Whether A = B. Inputs: A, B. Outputs: C."""
    def ElementwiseLinear(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = 1) -> BlobReference:
        """X·w + b, with one w and one b for each feature of X flattened from `axis` on. Inputs: X, w, b. Outputs: Y."""
    ElementwiseLinearGradient: Callable[..., Any]
    def Elu(self, inputs: Blobs, outputs: Outputs = None, *, alpha: float = 1.0) -> BlobReference:
        """X where it is positive, and `alpha` · (exp(X) − 1) elsewhere. Inputs: X. Outputs: Y."""
    EluGradient: Callable[..., Any]
    def EnforceFinite(self, inputs: Blobs, outputs: Outputs = None) -> Any:
        """Stops the run if X holds NaN or infinity. Inputs: X. Outputs: none."""
    def EnsureCPUOutput(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X, which is on the CPU already. Inputs: X. Outputs: Y."""
    def EnsureDense(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X, with a gradient that is dense even if only lookups use the output. Inputs: X. Outputs: Y."""
    def Erf(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The error function. Inputs: X. Outputs: Y."""
    ErfGradient: Callable[..., Any]
    def Exp(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """e to the power of X. Inputs: X. Outputs: Y."""
    def Expand(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X broadcast against the shape that the second input lists, where -1 keeps a size. Inputs: X, shape. Outputs: Y."""
    def ExpandDims(self, inputs: Blobs, outputs: Outputs = None, *, dims: Ints) -> BlobReference:
        """X with new axes of size 1, at the places `dims` of the result. Inputs: X. Outputs: Y."""
    ExpandGradient: Callable[..., Any]
    def FC(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = 1, axis_w: int = 1) -> BlobReference:
        """X·Wᵀ + b, with X flattened from `axis` on and W from `axis_w` on. Inputs: X, W, b. Outputs: Y."""
    FCGradient: Callable[..., Any]
    def FCTransposed(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = 1, axis_w: int = 1) -> BlobReference:
        """X·W + b: FC with a weight whose input axes come first, before `axis_w`. Inputs: X, W, b. Outputs: Y."""
    FCTransposedGradient: Callable[..., Any]
    def FP16MomentumSGDUpdate(self, inputs: Blobs, outputs: Outputs = None, *, momentum: float = 0.0, nesterov: Flag = False, weight_decay: float = 0.0, fp32_update: Flag = False) -> Any:
        """FP32MomentumSGDUpdate for halves. It computes in float32, whatever `fp32_update` says. Inputs: grad, moment, lr, param. Outputs: step, moment, param."""
    def FP32MomentumSGDUpdate(self, inputs: Blobs, outputs: Outputs = None, *, momentum: float = 0.0, nesterov: Flag = False, weight_decay: float = 0.0) -> Any:
        """MomentumSGDUpdate with `weight_decay`·param added to the gradient. Inputs: grad, moment, lr, param. Outputs: step, moment, param."""
    def Flatten(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = 1) -> BlobReference:
        """X as a matrix: the axes before `axis` make the rows, and the others the columns. Inputs: X. Outputs: Y."""
    def FlattenToVec(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X with one axis. Inputs: X. Outputs: Y."""
    def Float16ConstantFill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False, value: Any = 0.0, dtype: Any = None) -> BlobReference:
        """One float16 value everywhere. Inputs: [like], [value]. Outputs: Y."""
    def Float16UniformFill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False, min: float = 0.0, max: float = 1.0) -> BlobReference:
        """Uniform float16 values between `min` and `max`. Inputs: [like], [min], [max]. Outputs: Y."""
    def FloatToHalf(self, inputs: Blobs, outputs: Outputs = None, *, clip: Flag = False) -> BlobReference:
        """float32 values rounded to float16. With `clip`, none overflows to infinity. Inputs: X. Outputs: Y."""
    def Floor(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X rounded down. Inputs: X. Outputs: Y."""
    def Free(self, inputs: Blobs, outputs: Outputs = None) -> Any:
        """Its inputs, unchanged. Caffe2 releases their memory here; a plan does that by itself. Inputs: one or more X. Outputs: one or more Y."""
    def FusedBatchNorm(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', epsilon: float = 1e-05, relu: Flag = False) -> BlobReference:
        """SpatialBN in test mode, then the sum with `shortcut` if there is one, then Relu if asked. Inputs: X, scale, bias, mean, var, [shortcut]. Outputs: Y."""
    def FusedConv(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', pad: int | None = None, pad_t: int | None = None, pad_l: int | None = None, pad_b: int | None = None, pad_r: int | None = None, pads: Ints = (), kernel: int | None = None, kernel_h: int | None = None, kernel_w: int | None = None, kernels: Ints = (), stride: int | None = None, stride_h: int | None = None, stride_w: int | None = None, strides: Ints = (), legacy_pad: Literal[0, 1, 2, 3] = 0, group: int = 1, no_bias: Flag = False, no_gradient_to_input: Flag = False, dilation: int | None = None, dilation_h: int | None = None, dilation_w: int | None = None, dilations: Ints = (), epsilon: float = 1e-05, relu: Flag = False) -> BlobReference:
        """Conv without a bias, and then FusedBatchNorm. Inputs: X, W, scale, bias, mean, var, [shortcut]. Outputs: Y."""
    def GE(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = -1, axis_str: str = '', order: str = 'NCHW', broadcast: Flag = False) -> BlobReference:
        """Whether A ≥ B. Inputs: A, B. Outputs: C."""
    def GRUUnit(self, inputs: Blobs, outputs: Outputs = None, *, sequence_lengths: Flag = True, drop_states: Flag = False, forget_bias: float = 0.0) -> BlobReference:
        """One GRU step, from the reset and update gates and the candidate, side by side. Inputs: H_prev, gates, lengths, [timestep]. Outputs: H."""
    GRUUnitGradient: Callable[..., Any]
    def GT(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = -1, axis_str: str = '', order: str = 'NCHW', broadcast: Flag = False) -> BlobReference:
        """Whether A > B. Inputs: A, B. Outputs: C."""
    def Gather(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = 0, match_outer: Literal[0] = 0, wrap_indices: Flag | None = None, dense_gradient: Flag = False) -> BlobReference:
        """The entries of `data` at `indices` along `axis`. On axis 0 the gradient is sparse. Negative ids count from the end if `wrap_indices` is set, as it is by default on axis 0. Training with them needs it set explicitly. Inputs: data, indices. Outputs: Y."""
    def GaussianFill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False, mean: float = 0.0, std: float = 1.0) -> BlobReference:
        """Normal with `mean` and `std`. Inputs: [like]. Outputs: Y."""
    def Gelu(self, inputs: Blobs, outputs: Outputs = None, *, fast_gelu: Flag = False) -> BlobReference:
        """X times the normal distribution function of X, approximated with tanh if `fast_gelu`. Inputs: X. Outputs: Y."""
    GeluGradient: Callable[..., Any]
    @overload
    def GenerateProposals(self, inputs: Blobs, outputs: None = None, *, legacy_plus_one: Flag = True, correct_transform_coords: Flag = True, angle_bound_on: Flag = True, angle_bound_lo: int = -90, angle_bound_hi: int = 90, clip_angle_thresh: float = 1.0, spatial_scale: float = 0.0625, pre_nms_topN: int = 6000, post_nms_topN: int = 300, nms_thresh: float = 0.7, min_size: float = 16.0) -> tuple[BlobReference, BlobReference]:
        """The best of the anchors at every position, moved by their deltas, after suppression. Inputs: scores, deltas, im_info, anchors. Outputs: RoIs, RoI_scores."""
    @overload
    def GenerateProposals(self, inputs: Blobs, outputs: Outputs = ..., *, legacy_plus_one: Flag = True, correct_transform_coords: Flag = True, angle_bound_on: Flag = True, angle_bound_lo: int = -90, angle_bound_hi: int = 90, clip_angle_thresh: float = 1.0, spatial_scale: float = 0.0625, pre_nms_topN: int = 6000, post_nms_topN: int = 300, nms_thresh: float = 0.7, min_size: float = 16.0) -> Any:
        """The best of the anchors at every position, moved by their deltas, after suppression. Inputs: scores, deltas, im_info, anchors. Outputs: RoIs, RoI_scores."""
    @overload
    def GenerateProposalsCPP(self, inputs: Blobs, outputs: None = None, *, legacy_plus_one: Flag = True, correct_transform_coords: Flag = True, angle_bound_on: Flag = True, angle_bound_lo: int = -90, angle_bound_hi: int = 90, clip_angle_thresh: float = 1.0, spatial_scale: float = 0.0625, pre_nms_topN: int = 6000, post_nms_topN: int = 300, nms_thresh: float = 0.7, min_size: float = 16.0) -> tuple[BlobReference, BlobReference]:
        """An old name of GenerateProposals. Inputs: scores, deltas, im_info, anchors. Outputs: RoIs, RoI_scores."""
    @overload
    def GenerateProposalsCPP(self, inputs: Blobs, outputs: Outputs = ..., *, legacy_plus_one: Flag = True, correct_transform_coords: Flag = True, angle_bound_on: Flag = True, angle_bound_lo: int = -90, angle_bound_hi: int = 90, clip_angle_thresh: float = 1.0, spatial_scale: float = 0.0625, pre_nms_topN: int = 6000, post_nms_topN: int = 300, nms_thresh: float = 0.7, min_size: float = 16.0) -> Any:
        """An old name of GenerateProposals. Inputs: scores, deltas, im_info, anchors. Outputs: RoIs, RoI_scores."""
    def GivenBytesFill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False, values: Any = (), dtype: Any = 'uint8') -> BlobReference:
        """The bytes of the one string in `values`, as a `dtype` that Caffe2 lacks. Inputs: [like]. Outputs: Y."""
    def GivenTensorBoolFill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False, values: Any = (), dtype: Any = None) -> BlobReference:
        """The given `values` as booleans. Inputs: [like]. Outputs: Y."""
    def GivenTensorByteStringToUInt8Fill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False, values: Any = (), dtype: Any = None) -> BlobReference:
        """The bytes of the one string in `values`, as uint8. Inputs: [like]. Outputs: Y."""
    def GivenTensorDoubleFill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False, values: Any = (), dtype: Any = None) -> BlobReference:
        """The given `values` as float64. Caffe2 reads them rounded to float32. Inputs: [like]. Outputs: Y."""
    def GivenTensorFill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False, values: Any = (), dtype: Any = None) -> BlobReference:
        """The given `values`, as float32 unless `dtype` says otherwise. Inputs: [like]. Outputs: Y."""
    def GivenTensorInt16Fill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False, values: Any = (), dtype: Any = None) -> BlobReference:
        """The given `values` as int16. Inputs: [like]. Outputs: Y."""
    def GivenTensorInt64Fill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False, values: Any = (), dtype: Any = None) -> BlobReference:
        """The given `values` as int64. Inputs: [like]. Outputs: Y."""
    def GivenTensorIntFill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False, values: Any = (), dtype: Any = None) -> BlobReference:
        """The given `values` as int32. Inputs: [like]. Outputs: Y."""
    def GivenTensorStringFill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False, values: Any = (), dtype: Any = None) -> BlobReference:
        """The given `values` as byte strings. Inputs: [like]. Outputs: Y."""
    def Glu(self, inputs: Blobs, outputs: Outputs = None, *, dim: int = -1) -> BlobReference:
        """The first half of X along the axis `dim`, times the sigmoid of the second half. Inputs: X. Outputs: Y."""
    @overload
    def GroupNorm(self, inputs: Blobs, outputs: str | None = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', epsilon: float = 1e-05, group: int = 32) -> BlobReference:
        """Standardizes each of an example's `group` groups of channels, then scales and shifts. Inputs: X, scale, bias. Outputs: Y, [mean], [inv_std]."""
    @overload
    def GroupNorm(self, inputs: Blobs, outputs: Outputs = ..., *, order: Literal['NCHW', 'NHWC'] = 'NCHW', epsilon: float = 1e-05, group: int = 32) -> Any:
        """Standardizes each of an example's `group` groups of channels, then scales and shifts. Inputs: X, scale, bias. Outputs: Y, [mean], [inv_std]."""
    GroupNormGradient: Callable[..., Any]
    def HalfToFloat(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """float16 values as float32. Inputs: X. Outputs: Y."""
    def HaltUnlessMultiple(self, inputs: Blobs, outputs: Outputs = None, *, period: int) -> Any:
        """Skips the rest of the net unless the counter is a multiple of `period`. Inputs: counter. Outputs: none."""
    def HardSigmoid(self, inputs: Blobs, outputs: Outputs = None, *, alpha: float = 0.2, beta: float = 0.5) -> BlobReference:
        """`alpha` · X + `beta`, clipped to the range from 0 to 1. Inputs: X. Outputs: Y."""
    HardSigmoidGradient: Callable[..., Any]
    def HasScope(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """Whether a scope still holds the blobs of a Do. Inputs: scope. Outputs: Y."""
    def If(self, inputs: Blobs, outputs: Outputs = None, *, then_net: Any, else_net: Any = None) -> Any:
        """Runs `then_net` if the condition is true, else `else_net`, on the blobs around it. Inputs: condition, [any number of blobs]. Outputs: [any number of blobs]."""
    @overload
    def InstanceNorm(self, inputs: Blobs, outputs: str | None = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', epsilon: float = 1e-05) -> BlobReference:
        """Standardizes each channel of each example, then scales and shifts it. Inputs: X, scale, bias. Outputs: Y, [mean], [inv_std]."""
    @overload
    def InstanceNorm(self, inputs: Blobs, outputs: Outputs = ..., *, order: Literal['NCHW', 'NHWC'] = 'NCHW', epsilon: float = 1e-05) -> Any:
        """Standardizes each channel of each example, then scales and shifts it. Inputs: X, scale, bias. Outputs: Y, [mean], [inv_std]."""
    InstanceNormGradient: Callable[..., Any]
    def IsEmpty(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """Whether X has no elements, as a bool scalar. Inputs: X. Outputs: Y."""
    def IsNaN(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """1 for each NaN and 0 for each number, as uint8. Inputs: X. Outputs: Y."""
    def Iter(self, inputs: Blobs = (), outputs: Outputs = None) -> BlobReference:
        """`iter` plus one. Without an input it counts on from its output, which starts at 0. Inputs: [iter]. Outputs: iter."""
    def L1Distance(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The sum of |X − Y|, for each example. Inputs: X, Y. Outputs: Z."""
    L1DistanceGradient: Callable[..., Any]
    def LE(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = -1, axis_str: str = '', order: str = 'NCHW', broadcast: Flag = False) -> BlobReference:
        """Whether A ≤ B. Inputs: A, B. Outputs: C."""
    @overload
    def LRN(self, inputs: Blobs, outputs: str | None = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', size: int, alpha: float = 0.0, beta: float = 0.0, bias: float = 1.0) -> BlobReference:
        """X / (bias + alpha · the mean of X² over `size` neighbouring channels) ^ beta. Inputs: X. Outputs: Y, [scale]."""
    @overload
    def LRN(self, inputs: Blobs, outputs: Outputs = ..., *, order: Literal['NCHW', 'NHWC'] = 'NCHW', size: int, alpha: float = 0.0, beta: float = 0.0, bias: float = 1.0) -> Any:
        """X / (bias + alpha · the mean of X² over `size` neighbouring channels) ^ beta. Inputs: X. Outputs: Y, [scale]."""
    LRNGradient: Callable[..., Any]
    @overload
    def LSTMUnit(self, inputs: Blobs, outputs: None = None, *, sequence_lengths: Flag = True, drop_states: Flag = False, forget_bias: float = 0.0) -> tuple[BlobReference, BlobReference]:
        """One LSTM step, from the input, forget and output gates and the candidate, side by side. Inputs: H_prev, C_prev, gates, lengths, [timestep]. Outputs: H, C."""
    @overload
    def LSTMUnit(self, inputs: Blobs, outputs: Outputs = ..., *, sequence_lengths: Flag = True, drop_states: Flag = False, forget_bias: float = 0.0) -> Any:
        """One LSTM step, from the input, forget and output gates and the candidate, side by side. Inputs: H_prev, C_prev, gates, lengths, [timestep]. Outputs: H, C."""
    LSTMUnitGradient: Callable[..., Any]
    def LT(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = -1, axis_str: str = '', order: str = 'NCHW', broadcast: Flag = False) -> BlobReference:
        """Whether A < B. Inputs: A, B. Outputs: C."""
    def LabelCrossEntropy(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """For each example, −log of the probability that X gives to its label. Inputs: X, labels. Outputs: Y."""
    LabelCrossEntropyGradient: Callable[..., Any]
    def Lars(self, inputs: Blobs, outputs: Outputs = None, *, offset: float = 0.5, lr_min: float = 0.02) -> BlobReference:
        """A layer's learning rate factor: trust / (‖dX‖ / ‖X‖ + weight_decay + offset), clipped. Inputs: X, dX, weight_decay, trust, lr_max. Outputs: lr_factor."""
    @overload
    def LayerNorm(self, inputs: Blobs, outputs: str | None = None, *, axis: int = 1, epsilon: float = 1e-05, elementwise_affine: Flag = False) -> BlobReference:
        """Standardizes X over the axes from `axis` on; `elementwise_affine` adds a scale and a bias. Inputs: X, [scale], [bias]. Outputs: Y, [mean], [std]."""
    @overload
    def LayerNorm(self, inputs: Blobs, outputs: Outputs = ..., *, axis: int = 1, epsilon: float = 1e-05, elementwise_affine: Flag = False) -> Any:
        """Standardizes X over the axes from `axis` on; `elementwise_affine` adds a scale and a bias. Inputs: X, [scale], [bias]. Outputs: Y, [mean], [std]."""
    LayerNormGradient: Callable[..., Any]
    def LeakyRelu(self, inputs: Blobs, outputs: Outputs = None, *, alpha: float = 0.01) -> BlobReference:
        """X where it is positive, and `alpha` · X elsewhere. Inputs: X. Outputs: Y."""
    LeakyReluGradient: Callable[..., Any]
    def LearningRate(self, inputs: Blobs, outputs: Outputs = None, *, base_lr: float, policy: str, stepsize: int = 0, gamma: float = 0.0, power: float = 0.0, max_iter: int = -1, num_iter: int = 0, start_multiplier: float = 0.0, end_multiplier: float = 0.0, multiplier: float = 0.5, multiplier_1: float = 1.0, multiplier_2: float = 1.0, num_iter_1: int = 0, num_iter_2: int = 0, active_first: Flag = True, active_period: int = -1, inactive_period: int = -1, m1: float = 0.5, m2: float = 0.5, m3: float = 0.5, n1: int = 0, n2: int = 0, min_lr: float = 0.1, max_lr: float = 0.005, decay: float = 1.0, period: int = 50, t_mult: float = 1.0, lr_shrink: float = 0.99, start_warmup_multiplier: float = 0.1, constant_warmup_num_iter: int = 10000000, linear_warmup_num_iter: int = 10000000, cyclical_max_lr: float = 0.05, cyclical_step_size: int = 1000000, cyclical_decay: float = 1.0, cosine_min_lr: float = 0.1, cosine_max_lr: float = 0.5, cosine_period: int = 50, cosine_t_mult: float = 1.0, cosine_lr_shrink: float = 0.99, sub_policy_num_iters: Ints = (), lr_scale: float = 1.0) -> BlobReference:
        """`base_lr` times a factor that `policy` derives from the iteration. The policy "composite" takes the arguments of its n-th part as `sub_policy_<n>_<argument>`. Inputs: iter. Outputs: lr."""
    def LearningRateAdaption(self, inputs: Blobs, outputs: Outputs = None, *, lr_alpha: float = 0.01, normalized_lr_adaption: Flag = True) -> BlobReference:
        """lr minus `lr_alpha`·⟨grad, step⟩; if normalized, minus `lr_alpha`·lr·cos(grad, step). Inputs: lr, grad, step. Outputs: Y."""
    LengthsIndicesInGradientMeanGradient: Callable[..., Any]
    LengthsIndicesInGradientSumGradient: Callable[..., Any]
    def LengthsMean(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The mean of each bag of rows, or zeros for an empty bag. Inputs: data, lengths. Outputs: Y."""
    LengthsMeanGradient: Callable[..., Any]
    def LengthsRangeFill(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The place of each entry in its bag: lengths [2, 0, 1] give [0, 1, 0]. Inputs: lengths. Outputs: Y."""
    def LengthsSum(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The sum of each bag of rows. Inputs: data, lengths. Outputs: Y."""
    LengthsSumGradient: Callable[..., Any]
    def LengthsToSegmentIds(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The number of each entry's bag: lengths [2, 0, 1] give [0, 0, 2]. Inputs: lengths. Outputs: Y."""
    def LengthsWeightedSum(self, inputs: Blobs, outputs: Outputs = None, *, grad_on_weights: Flag = False) -> BlobReference:
        """The weighted sum of each bag of rows. Inputs: data, weights, lengths. Outputs: Y."""
    LengthsWeightedSumGradient: Callable[..., Any]
    LengthsWeightedSumWithMainInputGradient: Callable[..., Any]
    def Load(self, inputs: Blobs = (), outputs: Outputs = None, *, absolute_path: Flag = False, db_type: str = '', db: str = '', dbs: str | Sequence[str] = (), add_prefix: str = '', strip_prefix: str = '', source_blob_names: str | Sequence[str] = (), load_all: Flag = False, allow_incomplete: Flag = False, keep_device: Flag = False) -> Any:
        """Reads its outputs, or with `load_all` every blob, from `db`, `dbs` or readers. Inputs: [any number of readers]. Outputs: [any number of blobs]."""
    def Log(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The natural logarithm. Inputs: X. Outputs: Y."""
    def Log1p(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """log(1 + X), exact near zero. Inputs: X. Outputs: Y."""
    Log1pGradient: Callable[..., Any]
    def Logit(self, inputs: Blobs, outputs: Outputs = None, *, eps: float = 1e-06) -> BlobReference:
        """log(X / (1 − X)), with X clipped to the range from `eps` to 1 − `eps`. Inputs: X. Outputs: Y."""
    LogitGradient: Callable[..., Any]
    def LpNorm(self, inputs: Blobs, outputs: Outputs = None, *, p: Literal[1, 2] = 2, average: Flag = False) -> BlobReference:
        """The sum, or the `average`, of |X|ᵖ, with shape (1,). No root is taken. Inputs: X. Outputs: Y."""
    LpNormGradient: Callable[..., Any]
    def LpPool(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', pad: int | None = None, pad_t: int | None = None, pad_l: int | None = None, pad_b: int | None = None, pad_r: int | None = None, pads: Ints = (), kernel: int | None = None, kernel_h: int | None = None, kernel_w: int | None = None, kernels: Ints = (), stride: int | None = None, stride_h: int | None = None, stride_w: int | None = None, strides: Ints = (), legacy_pad: Literal[0, 1, 2, 3] = 0, dilation: int | None = None, dilation_h: int | None = None, dilation_w: int | None = None, dilations: Ints = (), global_pooling: Flag = False, p: float = 2.0) -> BlobReference:
        """The `p`-norm of each window. Inputs: X. Outputs: Y."""
    LpPoolGradient: Callable[..., Any]
    def MSRAFill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False) -> BlobReference:
        """Normal with a deviation of sqrt(2 / fan-out), where the fan-out is size over `shape[1]`. Inputs: [like]. Outputs: Y."""
    def MakeTwoClass(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The probabilities 1 − X and X, along a new last axis. Inputs: X. Outputs: Y."""
    MakeTwoClassGradient: Callable[..., Any]
    def MarginRankingCriterion(self, inputs: Blobs, outputs: Outputs = None, *, margin: float = 1.0) -> BlobReference:
        """max(0, margin − label·(X1 − X2)), where a label is 1 if X1 should rank higher, else −1. Inputs: X1, X2, labels. Outputs: Y."""
    MarginRankingCriterionGradient: Callable[..., Any]
    def MatMul(self, inputs: Blobs, outputs: Outputs = None, *, axis_a: int = 1, axis_b: int = 1, trans_a: Flag = False, trans_b: Flag = False) -> BlobReference:
        """The product of two matrices, each flattened at its axis and transposed if asked. The gradient operators that Caffe2 writes have a third input, whose shape the product takes. Inputs: A, B, [like]. Outputs: Y."""
    def Max(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The largest of its inputs, element by element. Inputs: one or more X. Outputs: Y."""
    MaxGradient: Callable[..., Any]
    def MaxPool(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', pad: int | None = None, pad_t: int | None = None, pad_l: int | None = None, pad_b: int | None = None, pad_r: int | None = None, pads: Ints = (), kernel: int | None = None, kernel_h: int | None = None, kernel_w: int | None = None, kernels: Ints = (), stride: int | None = None, stride_h: int | None = None, stride_w: int | None = None, strides: Ints = (), legacy_pad: Literal[0, 1, 2, 3] = 0, dilation: int | None = None, dilation_h: int | None = None, dilation_w: int | None = None, dilations: Ints = (), global_pooling: Flag = False, first_only: Flag = False) -> BlobReference:
        """The largest value of each window. As in Caffe2, every value that ties for it gets the window's whole gradient. With `first_only`, which Caffe2 ignores, only the first one does, as in PyTorch. Inputs: X. Outputs: Y."""
    def MaxPool1D(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', pad: int | None = None, pad_t: int | None = None, pad_l: int | None = None, pad_b: int | None = None, pad_r: int | None = None, pads: Ints = (), kernel: int | None = None, kernel_h: int | None = None, kernel_w: int | None = None, kernels: Ints = (), stride: int | None = None, stride_h: int | None = None, stride_w: int | None = None, strides: Ints = (), legacy_pad: Literal[0, 1, 2, 3] = 0, dilation: int | None = None, dilation_h: int | None = None, dilation_w: int | None = None, dilations: Ints = (), global_pooling: Flag = False, first_only: Flag = False) -> BlobReference:
        """MaxPool in 1-D. Inputs: X. Outputs: Y."""
    MaxPool1DGradient: Callable[..., Any]
    def MaxPool2D(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', pad: int | None = None, pad_t: int | None = None, pad_l: int | None = None, pad_b: int | None = None, pad_r: int | None = None, pads: Ints = (), kernel: int | None = None, kernel_h: int | None = None, kernel_w: int | None = None, kernels: Ints = (), stride: int | None = None, stride_h: int | None = None, stride_w: int | None = None, strides: Ints = (), legacy_pad: Literal[0, 1, 2, 3] = 0, dilation: int | None = None, dilation_h: int | None = None, dilation_w: int | None = None, dilations: Ints = (), global_pooling: Flag = False, first_only: Flag = False) -> BlobReference:
        """MaxPool in 2-D. Inputs: X. Outputs: Y."""
    MaxPool2DGradient: Callable[..., Any]
    def MaxPool3D(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', pad: int | None = None, pad_t: int | None = None, pad_l: int | None = None, pad_b: int | None = None, pad_r: int | None = None, pads: Ints = (), kernel: int | None = None, kernel_h: int | None = None, kernel_w: int | None = None, kernels: Ints = (), stride: int | None = None, stride_h: int | None = None, stride_w: int | None = None, strides: Ints = (), legacy_pad: Literal[0, 1, 2, 3] = 0, dilation: int | None = None, dilation_h: int | None = None, dilation_w: int | None = None, dilations: Ints = (), global_pooling: Flag = False, first_only: Flag = False) -> BlobReference:
        """MaxPool in 3-D. Inputs: X. Outputs: Y."""
    MaxPool3DGradient: Callable[..., Any]
    MaxPoolGradient: Callable[..., Any]
    def Mean(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The mean of its inputs. Inputs: one or more X. Outputs: Y."""
    MeanGradient: Callable[..., Any]
    def MergeDim(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X with its first two axes merged. Inputs: X. Outputs: Y."""
    def Min(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The smallest of its inputs, element by element. Inputs: one or more X. Outputs: Y."""
    MinGradient: Callable[..., Any]
    def Mish(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X · tanh(softplus(X)). Inputs: X. Outputs: Y."""
    MishGradient: Callable[..., Any]
    def Mod(self, inputs: Blobs, outputs: Outputs = None, *, divisor: int, sign_follow_divisor: Flag = False) -> BlobReference:
        """The remainder of integers by `divisor`. It has X's sign unless `sign_follow_divisor`. Inputs: X. Outputs: Y."""
    def MomentumSGD(self, inputs: Blobs, outputs: Outputs = None, *, momentum: float = 0.0, nesterov: Flag = False) -> Any:
        """Sets moment to momentum·moment + lr·grad, and gives the step to subtract. Inputs: grad, moment, lr. Outputs: step, moment."""
    def MomentumSGDUpdate(self, inputs: Blobs, outputs: Outputs = None, *, momentum: float = 0.0, nesterov: Flag = False) -> Any:
        """MomentumSGD, which also subtracts the step from the parameter. Inputs: grad, moment, lr, param. Outputs: step, moment, param."""
    def Mul(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = -1, axis_str: str = '', order: str = 'NCHW', broadcast: Flag = False) -> BlobReference:
        """A · B, element by element. Inputs: A, B. Outputs: C."""
    MulGradient: Callable[..., Any]
    def NCHW2NHWC(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """Moves the channel axis from second to last. Inputs: X. Outputs: Y."""
    def NE(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = -1, axis_str: str = '', order: str = 'NCHW', broadcast: Flag = False) -> BlobReference:
        """Whether A ≠ B. Inputs: A, B. Outputs: C."""
    def NHWC2NCHW(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """Moves the channel axis from last to second. Inputs: X. Outputs: Y."""
    def NanCheck(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X itself, but the run stops if it or its gradient holds NaN or infinity. Inputs: X, [any number of others]. Outputs: Y."""
    def Negative(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """−X. Inputs: X. Outputs: Y."""
    def Normalize(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = -1) -> BlobReference:
        """X divided by its Euclidean norm along `axis`. Inputs: X. Outputs: Y."""
    NormalizeGradient: Callable[..., Any]
    def NormalizeL1(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = -1) -> BlobReference:
        """X divided by the sum of its magnitudes along `axis`. Zero vectors stay as they are. Inputs: X. Outputs: Y."""
    def Not(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The opposite of each truth value. Inputs: X. Outputs: Y."""
    def NumpyTile(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """Copies of X, end to end: along each axis, as many as `repeats` lists for it. Inputs: X, repeats. Outputs: Y."""
    def OneHot(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """For each id, a float32 row of `index_size` zeros with a one at that id. Inputs: indices, index_size. Outputs: Y."""
    def Or(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = -1, axis_str: str = '', order: str = 'NCHW', broadcast: Flag = False) -> BlobReference:
        """Whether A or B holds. Inputs: A, B. Outputs: C."""
    def OrthogonalFill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False, gain: float = 1.0) -> BlobReference:
        """Orthonormal rows or columns times `gain`, with all axes after the first taken as one. Inputs: [like]. Outputs: Y."""
    def PRelu(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW') -> BlobReference:
        """LeakyRelu with a learned slope for each channel, or one for all. Inputs: X, slope. Outputs: Y."""
    PReluGradient: Callable[..., Any]
    def PadImage(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', pad: int | None = None, pad_t: int | None = None, pad_l: int | None = None, pad_b: int | None = None, pad_r: int | None = None, pads: Ints = (), mode: Literal['constant', 'reflect', 'edge'] = 'constant', value: float = 0.0, legacy_pad: Literal[0] = 0) -> BlobReference:
        """Pads height and width with `value`, with a reflection, or with the edge. Inputs: X. Outputs: Y."""
    PadImageGradient: Callable[..., Any]
    def Pow(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = -1, axis_str: str = '', order: str = 'NCHW', broadcast: Flag = False, exponent: float | None = None) -> BlobReference:
        """A to the power of `exponent`, or of B. Inputs: A, [B]. Outputs: C."""
    def PrependDim(self, inputs: Blobs, outputs: Outputs = None, *, dim_size: int) -> BlobReference:
        """X with its first axis split in two, of which the first has `dim_size` entries. Inputs: X. Outputs: Y."""
    def Print(self, inputs: Blobs, outputs: Outputs = None, *, to_file: Flag = False, limit: int = 0, every_n: int = 1) -> Any:
        """Shows the first `limit` values on stderr or in '<blob>.log', once in `every_n` runs. Inputs: X. Outputs: none."""
    def Python(self, inputs: Blobs = (), outputs: Outputs = None, *, token: str, grad_output_indices: Ints = (), grad_input_indices: Ints = ()) -> Any:
        """Calls the function that `token` names with its inputs, and outputs to fill. Inputs: [any number of X]. Outputs: [any number of Y]."""
    def RMSPropUpdate(self, inputs: Blobs, outputs: Outputs = None, *, alpha: float = 0.99, epsilon: float = 1e-08, momentum: float = 0.0, centered: Flag = False) -> Any:
        """PyTorch's RMSprop. After lr: momentum_buffer if momentum > 0, then grad_avg if centered. Inputs: param, square_avg, grad, lr, [momentum_buffer], [grad_avg]. Outputs: param, square_avg, [momentum_buffer], [grad_avg]."""
    def Range(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """Evenly spaced values, from the inputs (stop), (start, stop) or (start, stop, step). Inputs: start, [stop], [step]. Outputs: Y."""
    def RangeFill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False) -> BlobReference:
        """0, 1, 2 and so on, as float32. Inputs: [like]. Outputs: Y."""
    def RankAgreement(self, inputs: Blobs, outputs: Outputs = None, *, subject: str = '') -> BlobReference:
        """One number, which stops the run unless it is the same on all ranks. Inputs: X. Outputs: Y."""
    def RankMean(self, inputs: Blobs, outputs: Outputs = None, *, subject: str = '') -> Any:
        """The mean over the ranks of each input, weighted by `share`, in one message. Integers are taken from rank 0. Inputs: share, one or more X. Outputs: one or more Y."""
    def RankShare(self, inputs: Blobs = (), outputs: Outputs = None, *, subject: str = '') -> BlobReference:
        """This rank's fraction of all ranks' rows of `batch`. Without it, the ranks count the same. Inputs: [batch]. Outputs: Y."""
    def RankSum(self, inputs: Blobs, outputs: Outputs = None, *, subject: str = '') -> BlobReference:
        """The sum of one number over the ranks. Inputs: X. Outputs: Y."""
    def Reciprocal(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """1 / X. Inputs: X. Outputs: Y."""
    ReciprocalGradient: Callable[..., Any]
    def RecurrentNetwork(self, inputs: Blobs, outputs: Outputs = None, *, step_net: Any, timestep: str = 'timestep', recurrent_states: str | Sequence[str] = (), initial_recurrent_state_ids: Ints = (), link_internal: str | Sequence[str] = (), link_external: str | Sequence[str] = (), link_offset: Ints = (), link_window: Ints = (), alias_src: str | Sequence[str] = (), alias_dst: str | Sequence[str] = (), alias_offset: Ints = (), outputs_with_grads: Ints = (0,), param: Ints = ()) -> Any:
        """Runs `step_net` along the first axis of X, carrying states from step to step. The last output holds the key of the steps' random numbers. Inputs: X, [any number of states_and_parameters]. Outputs: one or more states."""
    RecurrentNetworkGradient: Callable[..., Any]
    def ReduceBackMax(self, inputs: Blobs, outputs: Outputs = None, *, num_reduce_dim: int = 1) -> BlobReference:
        """The maximum over the last axes. Inputs: X, [lengths]. Outputs: Y."""
    ReduceBackMaxGradient: Callable[..., Any]
    def ReduceBackMean(self, inputs: Blobs, outputs: Outputs = None, *, num_reduce_dim: int = 1) -> BlobReference:
        """The mean over the last axes. Inputs: X, [lengths]. Outputs: Y."""
    ReduceBackMeanGradient: Callable[..., Any]
    def ReduceBackSum(self, inputs: Blobs, outputs: Outputs = None, *, num_reduce_dim: int = 1) -> BlobReference:
        """The sum over the last axes. Inputs: X, [lengths]. Outputs: Y."""
    ReduceBackSumGradient: Callable[..., Any]
    def ReduceFrontMax(self, inputs: Blobs, outputs: Outputs = None, *, num_reduce_dim: int = 1) -> BlobReference:
        """The maximum over the first axes. Inputs: X, [lengths]. Outputs: Y."""
    ReduceFrontMaxGradient: Callable[..., Any]
    def ReduceFrontMean(self, inputs: Blobs, outputs: Outputs = None, *, num_reduce_dim: int = 1) -> BlobReference:
        """The mean over the first axes. Inputs: X, [lengths]. Outputs: Y."""
    ReduceFrontMeanGradient: Callable[..., Any]
    def ReduceFrontSum(self, inputs: Blobs, outputs: Outputs = None, *, num_reduce_dim: int = 1) -> BlobReference:
        """The sum over the first axes. Inputs: X, [lengths]. Outputs: Y."""
    ReduceFrontSumGradient: Callable[..., Any]
    def ReduceL1(self, inputs: Blobs, outputs: Outputs = None, *, axes: Ints = (), keepdims: Flag = True) -> BlobReference:
        """The L1 norm over `axes`, or over all. Inputs: X. Outputs: Y."""
    ReduceL1Gradient: Callable[..., Any]
    def ReduceL2(self, inputs: Blobs, outputs: Outputs = None, *, axes: Ints = (), keepdims: Flag = True) -> BlobReference:
        """The L2 norm over `axes`, or over all. Inputs: X. Outputs: Y."""
    ReduceL2Gradient: Callable[..., Any]
    def ReduceMax(self, inputs: Blobs, outputs: Outputs = None, *, axes: Ints = (), keepdims: Flag = True) -> BlobReference:
        """The maximum over `axes`, or over all. Inputs: X. Outputs: Y."""
    ReduceMaxGradient: Callable[..., Any]
    def ReduceMean(self, inputs: Blobs, outputs: Outputs = None, *, axes: Ints = (), keepdims: Flag = True) -> BlobReference:
        """The mean over `axes`, or over all. Inputs: X. Outputs: Y."""
    ReduceMeanGradient: Callable[..., Any]
    def ReduceMin(self, inputs: Blobs, outputs: Outputs = None, *, axes: Ints = (), keepdims: Flag = True) -> BlobReference:
        """The minimum over `axes`, or over all. Inputs: X. Outputs: Y."""
    ReduceMinGradient: Callable[..., Any]
    def ReduceSum(self, inputs: Blobs, outputs: Outputs = None, *, axes: Ints = (), keepdims: Flag = True) -> BlobReference:
        """The sum over `axes`, or over all. Inputs: X. Outputs: Y."""
    ReduceSumGradient: Callable[..., Any]
    def Relu(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """max(X, 0). Inputs: X. Outputs: Y."""
    ReluGradient: Callable[..., Any]
    def ReluN(self, inputs: Blobs, outputs: Outputs = None, *, n: float = 6.0) -> BlobReference:
        """X clipped to the range from 0 to `n`. Inputs: X. Outputs: Y."""
    ReluNGradient: Callable[..., Any]
    def ReplaceNaN(self, inputs: Blobs, outputs: Outputs = None, *, value: float = 0.0) -> BlobReference:
        """X with `value` in place of each NaN. Inputs: X. Outputs: Y."""
    @overload
    def Reshape(self, inputs: Blobs, outputs: str | None = None, *, shape: Ints | None = None) -> BlobReference:
        """X in the `shape` of the argument or second input. 0 keeps a size; -1 takes what is left. Inputs: X, [shape]. Outputs: Y, [old_shape]."""
    @overload
    def Reshape(self, inputs: Blobs, outputs: Outputs = ..., *, shape: Ints | None = None) -> Any:
        """X in the `shape` of the argument or second input. 0 keeps a size; -1 takes what is left. Inputs: X, [shape]. Outputs: Y, [old_shape]."""
    def ResizeLike(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X in the shape of the second input. Inputs: X, like. Outputs: Y."""
    def ResizeNearest(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', height_scale: float = 1.0, width_scale: float = 1.0) -> BlobReference:
        """Scales height and width by repeating or dropping pixels. `scales` overrides the arguments. Inputs: X, [scales]. Outputs: Y."""
    ResizeNearestGradient: Callable[..., Any]
    def ReversePackedSegs(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """Padded sequences of shape (time, batch, features), each reversed up to its length. Inputs: data, lengths. Outputs: Y."""
    def RmsProp(self, inputs: Blobs, outputs: Outputs = None, *, decay: float = 0.9, momentum: float = 0.0, epsilon: float = 1e-05) -> Any:
        """Caffe2's RMSProp step: momentum·moment + lr·grad / √(mean_square + epsilon). Inputs: grad, mean_square, moment, lr. Outputs: step, mean_square, moment."""
    def RoIAlign(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', spatial_scale: float = 1.0, pooled_h: int = 1, pooled_w: int = 1, sampling_ratio: int = -1, aligned: Flag = False) -> BlobReference:
        """The mean of bilinear samples in each bin of each RoI, as in Mask R-CNN. Inputs: X, RoIs. Outputs: Y."""
    RoIAlignGradient: Callable[..., Any]
    @overload
    def RoIPool(self, inputs: Blobs, outputs: str | None = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', spatial_scale: float = 1.0, pooled_h: int = 1, pooled_w: int = 1, is_test: Flag = False) -> BlobReference:
        """The largest pixel in each bin of each RoI, as in Fast R-CNN, and its place in its map. A bin without pixels gives 0, at place -1. Inputs: X, RoIs. Outputs: Y, [argmax]."""
    @overload
    def RoIPool(self, inputs: Blobs, outputs: Outputs = ..., *, order: Literal['NCHW', 'NHWC'] = 'NCHW', spatial_scale: float = 1.0, pooled_h: int = 1, pooled_w: int = 1, is_test: Flag = False) -> Any:
        """The largest pixel in each bin of each RoI, as in Fast R-CNN, and its place in its map. A bin without pixels gives 0, at place -1. Inputs: X, RoIs. Outputs: Y, [argmax]."""
    RoIPoolGradient: Callable[..., Any]
    def RowWiseSparseAdagrad(self, inputs: Blobs, outputs: Outputs = None, *, epsilon: float = 1e-05, decay: float = 1.0, weight_decay: float = 0.0, counter_halflife: Literal[-1] = -1) -> Any:
        """SparseAdagrad with one moment per row, which sums the row's mean squared gradient. Inputs: param, moment, indices, grad, lr. Outputs: param, moment."""
    def RowWiseSparseAdam(self, inputs: Blobs, outputs: Outputs = None, *, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-05, enableRAdam: Flag = False) -> Any:
        """SparseAdam with one second moment per row, of the row's mean squared gradient. Inputs: param, moment_1, moment_2, indices, grad, lr, iter. Outputs: param, moment_1, moment_2, [step]."""
    @overload
    def RowsFromOwners(self, inputs: Blobs, outputs: None = None, *, subject: str = '', rows: int, wrap_indices: Flag = False) -> tuple[BlobReference, BlobReference]:
        """The distinct rows that `indices` name of a sharded table, and each id's place in them. Inputs: shard, indices. Outputs: rows, places."""
    @overload
    def RowsFromOwners(self, inputs: Blobs, outputs: Outputs = ..., *, subject: str = '', rows: int, wrap_indices: Flag = False) -> Any:
        """The distinct rows that `indices` name of a sharded table, and each id's place in them. Inputs: shard, indices. Outputs: rows, places."""
    @overload
    def RowsToAll(self, inputs: Blobs, outputs: None = None, *, subject: str = '') -> tuple[BlobReference, BlobReference]:
        """The rows of all ranks' sparse gradients, each weighted by its rank's `share`. Inputs: share, indices, values. Outputs: indices, values."""
    @overload
    def RowsToAll(self, inputs: Blobs, outputs: Outputs = ..., *, subject: str = '') -> Any:
        """The rows of all ranks' sparse gradients, each weighted by its rank's `share`. Inputs: share, indices, values. Outputs: indices, values."""
    @overload
    def RowsToOwners(self, inputs: Blobs, outputs: None = None, *, subject: str = '', rows: int) -> tuple[BlobReference, BlobReference]:
        """Of all ranks' weighted sparse gradients, the rows that this rank owns. Inputs: share, indices, values. Outputs: indices, values."""
    @overload
    def RowsToOwners(self, inputs: Blobs, outputs: Outputs = ..., *, subject: str = '', rows: int) -> Any:
        """Of all ranks' weighted sparse gradients, the rows that this rank owns. Inputs: share, indices, values. Outputs: indices, values."""
    def RowwiseMax(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The maximum of each row of each matrix. Inputs: X. Outputs: Y."""
    RowwiseMaxGradient: Callable[..., Any]
    def Rsqrt(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """1 / √X. Inputs: X. Outputs: Y."""
    RsqrtGradient: Callable[..., Any]
    def Save(self, inputs: Blobs, outputs: Outputs = None, *, absolute_path: Flag = False, db_type: str = '', db: str, strip_prefix: str = '', blob_name_overrides: str | Sequence[str] = (), chunk_size: int = -1) -> Any:
        """Writes its inputs to the minidb `db`, which is replaced whole or not at all. Inputs: one or more blobs. Outputs: none."""
    def Scale(self, inputs: Blobs, outputs: Outputs = None, *, scale: float = 1.0) -> BlobReference:
        """X times the number `scale`. Inputs: X. Outputs: Y."""
    def ScatterAssign(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """`data` with the rows `indices` replaced in place. Of repeated ids, the last wins. Inputs: data, indices, slices. Outputs: Y."""
    def ScatterWeightedSum(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """Scales the rows `indices` of `data` by `weight` in place, then adds weighted slices. Pairs of slices and their weight follow the ids. A row is scaled as often as it is named. Inputs: data, weight, indices, slices, slices_weight, [any number of more]. Outputs: Y."""
    def Selu(self, inputs: Blobs, outputs: Outputs = None, *, alpha: float = 1.6732632423543772, scale: float = 1.0507009873554805) -> BlobReference:
        """Elu times `scale`. The defaults keep activations normalized. Inputs: X. Outputs: Y."""
    SeluGradient: Callable[..., Any]
    def Shape(self, inputs: Blobs, outputs: Outputs = None, *, axes: Ints = ()) -> BlobReference:
        """The sizes of X along `axes`, by default all, as int64. Inputs: X. Outputs: Y."""
    def Sigmoid(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """1 / (1 + exp(−X)). Inputs: X. Outputs: Y."""
    def SigmoidCrossEntropyWithLogits(self, inputs: Blobs, outputs: Outputs = None, *, log_D_trick: Flag = False, unjoined_lr_loss: Flag = False) -> BlobReference:
        """The binary cross entropy of sigmoid(logits) and targets, averaged over the last axis. Inputs: logits, targets. Outputs: Y."""
    SigmoidCrossEntropyWithLogitsGradient: Callable[..., Any]
    SigmoidGradient: Callable[..., Any]
    def Sign(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """−1, 0 or 1, by the sign of X. Inputs: X. Outputs: Y."""
    def Sin(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The sine. Inputs: X. Outputs: Y."""
    SinGradient: Callable[..., Any]
    def Sinh(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The hyperbolic sine. Inputs: X. Outputs: Y."""
    SinhGradient: Callable[..., Any]
    def Size(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The number of elements of X, as an int64 scalar. Inputs: X. Outputs: Y."""
    def Slice(self, inputs: Blobs, outputs: Outputs = None, *, starts: Ints = (), ends: Ints = ()) -> BlobReference:
        """X from `starts` up to `ends`, given as arguments or inputs. -1 is the very end of an axis. Inputs: X, [starts], [ends]. Outputs: Y."""
    SliceGradient: Callable[..., Any]
    def Softmax(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = 1) -> BlobReference:
        """eˣ divided by its sum over all the axes from `axis` on. Inputs: X. Outputs: Y."""
    SoftmaxGradient: Callable[..., Any]
    @overload
    def SoftmaxWithLoss(self, inputs: Blobs, outputs: None = None, *, axis: int = 1, scale: float = 1.0, label_prob: Flag = False, average_by_batch_size: Flag = False, order: Literal['NCHW'] = 'NCHW') -> tuple[BlobReference, BlobReference]:
        """The softmax P of the logits, and `scale` times its weighted mean cross entropy. Labels are class numbers, or with `label_prob` a distribution over the classes. The weighted sum is divided by the total weight, or with `average_by_batch_size` by the number of examples. Inputs: logits, labels, [weights]. Outputs: P, loss."""
    @overload
    def SoftmaxWithLoss(self, inputs: Blobs, outputs: Outputs = ..., *, axis: int = 1, scale: float = 1.0, label_prob: Flag = False, average_by_batch_size: Flag = False, order: Literal['NCHW'] = 'NCHW') -> Any:
        """The softmax P of the logits, and `scale` times its weighted mean cross entropy. Labels are class numbers, or with `label_prob` a distribution over the classes. The weighted sum is divided by the total weight, or with `average_by_batch_size` by the number of examples. Inputs: logits, labels, [weights]. Outputs: P, loss."""
    SoftmaxWithLossGradient: Callable[..., Any]
    def Softplus(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """log(1 + exp(X)). Inputs: X. Outputs: Y."""
    SoftplusGradient: Callable[..., Any]
    def Softsign(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X / (1 + |X|). Inputs: X. Outputs: Y."""
    SoftsignGradient: Callable[..., Any]
    def SparseAdadelta(self, inputs: Blobs, outputs: Outputs = None, *, epsilon: float = 1e-05, decay: float = 0.95) -> Any:
        """Adadelta on the rows `indices`, one after another. Inputs: param, moment, moment_delta, indices, grad, lr. Outputs: param, moment, moment_delta."""
    def SparseAdagrad(self, inputs: Blobs, outputs: Outputs = None, *, epsilon: float = 1e-05, decay: float = 1.0, weight_decay: float = 0.0) -> Any:
        """Adagrad on the rows `indices`, one after another. Inputs: param, moment, indices, grad, lr. Outputs: param, moment."""
    def SparseAdam(self, inputs: Blobs, outputs: Outputs = None, *, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-05, enableRAdam: Flag = False) -> Any:
        """Adam on the rows `indices`, one after another. `enableRAdam` rectifies the early steps. Inputs: param, moment_1, moment_2, indices, grad, lr, iter. Outputs: param, moment_1, moment_2, [step]."""
    SparseLengthsIndicesInGradientMeanGradient: Callable[..., Any]
    SparseLengthsIndicesInGradientSumGradient: Callable[..., Any]
    SparseLengthsIndicesInGradientWeightedSumGradient: Callable[..., Any]
    SparseLengthsIndicesInGradientWeightedSumWithMainInputGradient: Callable[..., Any]
    def SparseLengthsMean(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The mean of the table's rows for each bag of ids, or zeros for an empty bag. Inputs: data, indices, lengths. Outputs: Y."""
    def SparseLengthsSum(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The sum of the table's rows for each bag of ids. Inputs: data, indices, lengths. Outputs: Y."""
    def SparseLengthsWeightedSum(self, inputs: Blobs, outputs: Outputs = None, *, grad_on_weights: Flag = False) -> BlobReference:
        """The weighted sum of the table's rows for each bag of ids. Inputs: data, weights, indices, lengths. Outputs: Y."""
    def SparseMomentumSGDUpdate(self, inputs: Blobs, outputs: Outputs = None, *, momentum: float = 0.0, nesterov: Flag = False) -> Any:
        """MomentumSGDUpdate on the rows `indices`, one after another. Inputs: grad, moment, lr, param, indices. Outputs: step, moment, param."""
    def SparseToDense(self, inputs: Blobs, outputs: Outputs = None, *, output_first_dim: int = 0) -> BlobReference:
        """Zeros with `values` added at the rows `indices`. It has `output_first_dim` rows, or as many as the third input, or as the largest id needs. Inputs: indices, values, [like]. Outputs: Y."""
    def SparseUnsortedSegmentSum(self, inputs: Blobs, outputs: Outputs = None, *, num_segments: int = -1) -> BlobReference:
        """UnsortedSegmentSum of the rows `indices` of `data`. Inputs: data, indices, segment_ids. Outputs: Y."""
    @overload
    def SpatialBN(self, inputs: Blobs, outputs: str | None = None, *, order: Literal['NCHW', 'NHWC'] = 'NCHW', is_test: Flag = False, epsilon: float = 1e-05, num_batches: int = 1, momentum: float = 0.9) -> BlobReference:
        """Standardizes each channel, then scales and shifts it. In training it uses the batch's statistics, and moves the running mean and the running (unbiased) variance towards them by 1 − `momentum`. With `is_test` it uses the running ones. Inputs: X, scale, bias, mean, var. Outputs: Y, [mean], [var], [saved_mean], [saved_inv_std]."""
    @overload
    def SpatialBN(self, inputs: Blobs, outputs: Outputs = ..., *, order: Literal['NCHW', 'NHWC'] = 'NCHW', is_test: Flag = False, epsilon: float = 1e-05, num_batches: int = 1, momentum: float = 0.9) -> Any:
        """Standardizes each channel, then scales and shifts it. In training it uses the batch's statistics, and moves the running mean and the running (unbiased) variance towards them by 1 − `momentum`. With `is_test` it uses the running ones. Inputs: X, scale, bias, mean, var. Outputs: Y, [mean], [var], [saved_mean], [saved_inv_std]."""
    SpatialBNGradient: Callable[..., Any]
    def Split(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = 1, order: Literal['NCHW', 'NHWC'] = 'NCHW', add_axis: Flag = False, split: Ints = ()) -> Any:
        """X cut along `axis` into parts of the sizes `split`, by default equal ones. A second input may give the sizes. With `add_axis`, each part is one entry and lacks the axis. Inputs: X, [split]. Outputs: one or more Y."""
    def Sqr(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X². Inputs: X. Outputs: Y."""
    def Sqrt(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The square root. Inputs: X. Outputs: Y."""
    def SquaredL2Distance(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """Half the squared Euclidean distance between X and Y, for each example. Inputs: X, Y. Outputs: Z."""
    SquaredL2DistanceGradient: Callable[..., Any]
    def Squeeze(self, inputs: Blobs, outputs: Outputs = None, *, dims: Ints) -> BlobReference:
        """X without the axes `dims`, which must have size 1. Inputs: X. Outputs: Y."""
    def StopGradient(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X, as a constant that no gradient flows through. Inputs: X. Outputs: Y."""
    def Sub(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = -1, axis_str: str = '', order: str = 'NCHW', broadcast: Flag = False) -> BlobReference:
        """A − B. Inputs: A, B. Outputs: C."""
    SubGradient: Callable[..., Any]
    SubnetGradient: Callable[..., Any]
    def Sum(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The sum of its inputs, added from left to right. Inputs: one or more X. Outputs: Y."""
    def SumElements(self, inputs: Blobs, outputs: Outputs = None, *, average: Flag = False) -> BlobReference:
        """The sum, or the `average`, of all elements. Inputs: X. Outputs: Y."""
    SumElementsGradient: Callable[..., Any]
    def SumReduceLike(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = -1, axis_str: str = '', order: str = 'NCHW') -> BlobReference:
        """A summed to the shape of B: the reverse of legacy broadcasting. Inputs: A, B. Outputs: C."""
    def SumSqrElements(self, inputs: Blobs, outputs: Outputs = None, *, average: Flag = False) -> BlobReference:
        """The sum, or the `average`, of the squares of all elements. Inputs: X. Outputs: Y."""
    def Summarize(self, inputs: Blobs, outputs: Outputs = None, *, to_file: Flag = False) -> Any:
        """The minimum, maximum, mean and sample standard deviation, also in '<blob>.summary'. Inputs: X. Outputs: [statistics]."""
    def Swish(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """X · sigmoid(X). Inputs: X. Outputs: Y."""
    SwishGradient: Callable[..., Any]
    def Tan(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The tangent. Inputs: X. Outputs: Y."""
    TanGradient: Callable[..., Any]
    def Tanh(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """The hyperbolic tangent. Inputs: X. Outputs: Y."""
    TanhGradient: Callable[..., Any]
    def TensorProtosDBInput(self, inputs: Blobs, outputs: Outputs = None, *, batch_size: int = 0) -> Any:
        """The reader's next `batch_size` examples, an output for each field; with 0, one unstacked. Inputs: reader. Outputs: one or more fields."""
    def ThresholdedRelu(self, inputs: Blobs, outputs: Outputs = None, *, alpha: float = 1.0) -> BlobReference:
        """X where it exceeds `alpha`, and 0 elsewhere. Inputs: X. Outputs: Y."""
    ThresholdedReluGradient: Callable[..., Any]
    def Tile(self, inputs: Blobs, outputs: Outputs = None, *, tiles: int = 1, axis: int = 0) -> BlobReference:
        """`tiles` copies of X, end to end along `axis`. Inputs may give both numbers. Inputs: X, [tiles], [axis]. Outputs: Y."""
    TileGradient: Callable[..., Any]
    @overload
    def TopK(self, inputs: Blobs, outputs: None = None, *, k: int = -1, axis: int = -1) -> tuple[BlobReference, BlobReference]:
        """The `k` largest values along `axis`, in descending order, and their positions. If there are fewer than `k`, the rest are zeros at position −1. Inputs: X, [k]. Outputs: values, indices, [flat_indices]."""
    @overload
    def TopK(self, inputs: Blobs, outputs: Outputs = ..., *, k: int = -1, axis: int = -1) -> Any:
        """The `k` largest values along `axis`, in descending order, and their positions. If there are fewer than `k`, the rest are zeros at position −1. Inputs: X, [k]. Outputs: values, indices, [flat_indices]."""
    TopKGradient: Callable[..., Any]
    TopKGradientGradient: Callable[..., Any]
    def Transpose(self, inputs: Blobs, outputs: Outputs = None, *, axes: Ints = ()) -> BlobReference:
        """X with its axes in the order `axes`, by default reversed. Inputs: X. Outputs: Y."""
    def TruncatedNormalFill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False, mean: float = 0.0, std: float = 1.0) -> BlobReference:
        """Normal with `mean` and `std`, redrawn where it lies beyond two deviations. Inputs: [like]. Outputs: Y."""
    def UniformFill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False, min: float = 0.0, max: float = 1.0) -> BlobReference:
        """Uniform between `min` and `max`, which may also be the second and third input. Inputs: [like], [min], [max]. Outputs: Y."""
    def UniformIntFill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False, min: int = 0, max: int = 1) -> BlobReference:
        """Uniform int32 values from `min` to `max`, both included. Inputs: [like], [min], [max]. Outputs: Y."""
    @overload
    def Unique(self, inputs: Blobs, outputs: str | None = None) -> BlobReference:
        """The distinct ids in ascending order, and optionally the place of each id among them. Inputs: indices. Outputs: unique, [remapping]."""
    @overload
    def Unique(self, inputs: Blobs, outputs: Outputs = ...) -> Any:
        """The distinct ids in ascending order, and optionally the place of each id among them. Inputs: indices. Outputs: unique, [remapping]."""
    def UniqueUniformFill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False, min: int, max: int, dtype: Any = 'int32') -> BlobReference:
        """Distinct integers from `min` to `max` that avoid those of a second input. Inputs: [like], [avoid]. Outputs: Y."""
    def UnsortedSegmentMean(self, inputs: Blobs, outputs: Outputs = None, *, num_segments: int = -1) -> BlobReference:
        """Row i averages the rows of `data` whose segment id is i. Without any, it is zero. Inputs: data, segment_ids. Outputs: Y."""
    def UnsortedSegmentSum(self, inputs: Blobs, outputs: Outputs = None, *, num_segments: int = -1) -> BlobReference:
        """Row i sums the rows of `data` whose segment id is i, for `num_segments` or all ids. Inputs: data, segment_ids. Outputs: Y."""
    UnsortedSegmentSumGradient: Callable[..., Any]
    def UpsampleBilinear(self, inputs: Blobs, outputs: Outputs = None, *, order: Literal['NCHW'] = 'NCHW', height_scale: float = 1.0, width_scale: float = 1.0) -> BlobReference:
        """Scales height and width by linear interpolation, with the corner pixels aligned. Inputs: X, [scales]. Outputs: Y."""
    UpsampleBilinearGradient: Callable[..., Any]
    def UpsampleNearest(self, inputs: Blobs, outputs: Outputs = None, *, scale: int = 2) -> BlobReference:
        """Repeats each pixel `scale` times along the last two axes. Caffe2 has it in its Detectron library. Inputs: X. Outputs: Y."""
    UpsampleNearestGradient: Callable[..., Any]
    def WeightedSigmoidCrossEntropyWithLogits(self, inputs: Blobs, outputs: Outputs = None) -> BlobReference:
        """SigmoidCrossEntropyWithLogits with a weight for each logit. Inputs: logits, targets, weights. Outputs: Y."""
    WeightedSigmoidCrossEntropyWithLogitsGradient: Callable[..., Any]
    def WeightedSum(self, inputs: Blobs, outputs: Outputs = None, *, grad_on_w: Flag = False) -> BlobReference:
        """X₀·w₀ + X₁·w₁ + …, where each weight is a tensor of one number. Inputs: X, w, [any number of more]. Outputs: Y."""
    WeightedSumGradient: Callable[..., Any]
    def Where(self, inputs: Blobs, outputs: Outputs = None, *, broadcast_on_rows: Flag = False) -> BlobReference:
        """X where C holds, and Y elsewhere. With `broadcast_on_rows`, C has one value per row. Inputs: C, X, Y. Outputs: Z."""
    def While(self, inputs: Blobs, outputs: Outputs = None, *, loop_net: Any, cond_net: Any = None) -> Any:
        """Runs `loop_net` while the condition is true. `cond_net` runs before each test of it. Inputs: condition, [any number of blobs]. Outputs: [any number of blobs]."""
    def XavierFill(self, inputs: Blobs = (), outputs: Outputs = None, *, shape: Ints = (), extra_shape: Ints = (), input_as_shape: Flag = False) -> BlobReference:
        """Uniform within sqrt(3 / fan-in), where the fan-in is the size over `shape[0]`. Inputs: [like]. Outputs: Y."""
    def Xor(self, inputs: Blobs, outputs: Outputs = None, *, axis: int = -1, axis_str: str = '', order: str = 'NCHW', broadcast: Flag = False) -> BlobReference:
        """Whether exactly one of A and B holds. Inputs: A, B. Outputs: C."""
