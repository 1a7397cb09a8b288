"""The messages of predictor_consts.proto."""

from paramreg.proto.schema import POOL, message_class

DESCRIPTOR = POOL.FindFileByName("caffe2/proto/predictor_consts.proto")

PredictorConsts = message_class("caffe2.PredictorConsts")
