"""Converts a deploy net to ONNX."""
