"""Whole models as Caffe2 nets: an init net and a predict net, or a minidb predictor."""
