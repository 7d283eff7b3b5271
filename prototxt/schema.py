"""Caffe's protobuf messages, from ``caffe.desc``: the descriptor set of caffe.proto 1.0 (see CAFFE_LICENSE).

The classes are in a private descriptor pool, so they work without Caffe and beside ``caffe_pb2``.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

Message = Any  # The classes are created at run time, so a type checker cannot know their fields.

TRAIN, TEST = 0, 1
DESCRIPTOR_PATH = Path(__file__).with_name("caffe.desc")


def _load_message_classes() -> dict[str, Message]:
    file_descriptor = descriptor_pb2.FileDescriptorSet.FromString(DESCRIPTOR_PATH.read_bytes()).file[0]
    blob = next(message for message in file_descriptor.message_type if message.name == "BlobProto")
    data = next(field for field in blob.field if field.name == "data")
    # Packed floats have the wire format of their little-endian bytes, which numpy reads without a Python loop.
    data.type = data.TYPE_BYTES
    data.label = data.LABEL_OPTIONAL
    data.ClearField("options")
    return dict(message_factory.GetMessages([file_descriptor]))


_classes = _load_message_classes()
BlobProto: Message = _classes["caffe.BlobProto"]
Datum: Message = _classes["caffe.Datum"]
FillerParameter: Message = _classes["caffe.FillerParameter"]
LayerParameter: Message = _classes["caffe.LayerParameter"]
NetParameter: Message = _classes["caffe.NetParameter"]
ParamSpec: Message = _classes["caffe.ParamSpec"]
SolverParameter: Message = _classes["caffe.SolverParameter"]
SolverState: Message = _classes["caffe.SolverState"]
