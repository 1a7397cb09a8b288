"""Files: Caffe2 nets and minidb, safetensors, ONNX and YAML."""

# Importing these registers the operators that read and write files.
from paramreg.formats import datasets, logs, operators

__all__ = ["datasets", "logs", "operators"]
