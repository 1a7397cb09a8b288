"""Caffe2's optimizers. They add update operators to a net, and their state to its init net."""

from paramreg.caffe2.python._absent import stand_ins
from paramreg.caffe2.python.optimizer.adaptive import (
    AdadeltaOptimizer,
    AdagradOptimizer,
    AdamOptimizer,
    RmsPropOptimizer,
)
from paramreg.caffe2.python.optimizer.base import (
    AuxOptimizerParams,
    Optimizer,
    _optimizer_instance_count,
    reset_optimizer_instance_count,
)
from paramreg.caffe2.python.optimizer.builders import (
    _build,
    _get_param_to_device,
    add_weight_decay,
    build_adadelta,
    build_adagrad,
    build_adam,
    build_fp16_sgd,
    build_multi_precision_sgd,
    build_rms_prop,
    build_sgd,
    get_lr_injection,
    get_param_device,
    set_lr_injection,
)
from paramreg.caffe2.python.optimizer.sgd import (
    FP16SgdOptimizer,
    MultiPrecisionSgdOptimizer,
    SgdOptimizer,
    WeightDecayBuilder,
)

__all__ = [
    "AdadeltaOptimizer",
    "AdagradOptimizer",
    "AdamOptimizer",
    "AuxOptimizerParams",
    "FP16SgdOptimizer",
    "MultiPrecisionSgdOptimizer",
    "Optimizer",
    "RmsPropOptimizer",
    "SgdOptimizer",
    "WeightDecayBuilder",
    "_build",
    "_get_param_to_device",
    "_optimizer_instance_count",
    "add_weight_decay",
    "build_adadelta",
    "build_adagrad",
    "build_adam",
    "build_fp16_sgd",
    "build_multi_precision_sgd",
    "build_rms_prop",
    "build_sgd",
    "get_lr_injection",
    "get_param_device",
    "reset_optimizer_instance_count",
    "set_lr_injection",
]

globals().update(
    stand_ins(
        "experimental optimizers",
        "DecayAdagradOptimizer FtrlOptimizer GFtrlOptimizer StormOptimizer WngradOptimizer "
        "YellowFinOptimizer build_decay_adagrad build_ftrl build_gftrl build_storm build_wngrad "
        "build_yellowfin",
    )
)
