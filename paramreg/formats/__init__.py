"""Whole models in files: Caffe2 nets, ONNX, YAML and drawings."""
