"""The messages and enums of caffe2.proto."""

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from paramreg.proto.schema import POOL, message_class

DESCRIPTOR = POOL.FindFileByName("caffe2/proto/caffe2.proto")

Argument = message_class("caffe2.Argument")
BackendOptions = message_class("caffe2.BackendOptions")
BlobProto = message_class("caffe2.BlobProto")
DBReaderProto = message_class("caffe2.DBReaderProto")
DeviceOption = message_class("caffe2.DeviceOption")
ExecutionStep = message_class("caffe2.ExecutionStep")
MapFieldEntry = message_class("caffe2.MapFieldEntry")
NetDef = message_class("caffe2.NetDef")
OperatorDef = message_class("caffe2.OperatorDef")
PartitionInfo = message_class("caffe2.PartitionInfo")
PlanDef = message_class("caffe2.PlanDef")
QTensorProto = message_class("caffe2.QTensorProto")
TensorProto = message_class("caffe2.TensorProto")
TensorProtos = message_class("caffe2.TensorProtos")
TensorShape = message_class("caffe2.TensorShape")
TensorShapes = message_class("caffe2.TensorShapes")

DeviceTypeProto = EnumTypeWrapper(DESCRIPTOR.enum_types_by_name["DeviceTypeProto"])
CPU = PROTO_CPU = DeviceTypeProto.Value("PROTO_CPU")
CUDA = PROTO_CUDA = DeviceTypeProto.Value("PROTO_CUDA")
MKLDNN = PROTO_MKLDNN = DeviceTypeProto.Value("PROTO_MKLDNN")
OPENGL = PROTO_OPENGL = DeviceTypeProto.Value("PROTO_OPENGL")
OPENCL = PROTO_OPENCL = DeviceTypeProto.Value("PROTO_OPENCL")
IDEEP = PROTO_IDEEP = DeviceTypeProto.Value("PROTO_IDEEP")
HIP = PROTO_HIP = DeviceTypeProto.Value("PROTO_HIP")
FPGA = PROTO_FPGA = DeviceTypeProto.Value("PROTO_FPGA")
ORT = PROTO_ORT = DeviceTypeProto.Value("PROTO_ORT")
XLA = PROTO_XLA = DeviceTypeProto.Value("PROTO_XLA")
MLC = PROTO_MLC = DeviceTypeProto.Value("PROTO_MLC")
COMPILE_TIME_MAX_DEVICE_TYPES = PROTO_COMPILE_TIME_MAX_DEVICE_TYPES = DeviceTypeProto.Value(
    "PROTO_COMPILE_TIME_MAX_DEVICE_TYPES"
)
