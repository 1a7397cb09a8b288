"""The messages of metanet.proto."""

from paramreg.proto.schema import POOL, message_class

DESCRIPTOR = POOL.FindFileByName("caffe2/proto/metanet.proto")

BlobsMap = message_class("caffe2.BlobsMap")
MetaNetDef = message_class("caffe2.MetaNetDef")
ModelInfo = message_class("caffe2.ModelInfo")
NetsMap = message_class("caffe2.NetsMap")
PlansMap = message_class("caffe2.PlansMap")
StringMap = message_class("caffe2.StringMap")
