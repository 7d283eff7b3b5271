"""The engines that run a net: real Caffe, PyTorch and the ONNX writer."""
