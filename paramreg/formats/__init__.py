"""Files: Caffe2 nets and minidb, safetensors, ONNX and YAML."""
