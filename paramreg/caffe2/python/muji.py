"""Shorthands for device options."""

from typing import Any

from paramreg.caffe2.proto import caffe2_pb2


def OnGPU(gpu_id: int) -> Any:
    """The option for one GPU."""
    return caffe2_pb2.DeviceOption(device_type=caffe2_pb2.CUDA, device_id=gpu_id)


def OnCPU() -> Any:
    """The option for the CPU."""
    return caffe2_pb2.DeviceOption(device_type=caffe2_pb2.CPU)
