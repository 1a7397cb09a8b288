"""Caffe2's protobuf modules, over the private descriptor pool."""
