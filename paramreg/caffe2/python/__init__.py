"""The modules of `caffe2.python`, under their own names."""
