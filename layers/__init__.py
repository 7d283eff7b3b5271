"""Caffe Python layers, and the maths that they share with the PyTorch engine."""
