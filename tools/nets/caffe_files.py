"""Reads and writes Caffe's files: prototxt, ``.caffemodel`` and ``.solverstate``. It needs no Caffe."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from mscan.data_prep.errors import MscanError
from mscan.prototxt.schema import BlobProto, Message, NetParameter, SolverState

type Weights = dict[str, list[np.ndarray]]  # the blobs of each layer that has any


def read_text(path: Path) -> str:
    """Return a prototxt file without any byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise MscanError(f"{path} is not UTF-8 prototxt: {error}") from error


def parse_prototxt(text: str, message_class: Message, path: Path, allow_unknown_fields: bool = False) -> Message:
    """Parse the content of ``path``. Unknown fields may be those of a Caffe fork, which only Caffe can validate."""
    try:
        return text_format.Parse(text, message_class(), allow_unknown_field=allow_unknown_fields)
    except text_format.ParseError as error:
        raise MscanError(f"{path} is malformed: {error}") from error


def read_prototxt(path: Path, message_class: Message, allow_unknown_fields: bool = False) -> Message:
    return parse_prototxt(read_text(path), message_class, path, allow_unknown_fields)


def is_solver_state(path: Path) -> bool:
    try:
        state = SolverState.FromString(path.read_bytes())
    except DecodeError:
        return False
    return bool(state.HasField("iter") and state.history)


def read_binary_message(path: Path, message_class: Message) -> Message:
    try:
        return message_class.FromString(path.read_bytes())
    except DecodeError as error:
        raise MscanError(f"{path} is truncated, or is not a Caffe {message_class.DESCRIPTOR.name}") from error


def encode_blob(array: np.ndarray) -> Message:
    return BlobProto(shape={"dim": array.shape}, data=array.astype("<f4").tobytes())


def decode_blobs(blobs: Iterable[Message], path: Path) -> list[np.ndarray]:
    """Return read-only float32 arrays. ``path`` names the file in error messages."""
    try:
        arrays = [np.frombuffer(blob.data, "<f4").reshape(tuple(blob.shape.dim)) for blob in blobs]
    except ValueError as error:
        raise MscanError(f"{path} is damaged: a blob's size does not match its shape") from error
    if not all(np.isfinite(array).all() for array in arrays):
        raise MscanError(f"{path} contains NaN or infinite values; its training diverged")
    return arrays


def decode_weights(net: Message, path: Path) -> Weights:
    return {layer.name: decode_blobs(layer.blobs, path) for layer in net.layer if layer.blobs}


def read_weights(path: Path) -> Weights:
    return decode_weights(read_binary_message(path, NetParameter), path)


def encode_weights(net_name: str, weights: Weights, layer_messages: Iterable[Message] = ()) -> bytes:
    """Return a ``.caffemodel``. As in Caffe's own, ``layer_messages`` record the net that the weights belong to."""
    net = NetParameter(name=net_name, layer=layer_messages)
    layers = {layer.name: layer for layer in net.layer}
    for name, arrays in weights.items():
        layer = layers[name] if name in layers else net.layer.add(name=name)
        layer.blobs.extend(map(encode_blob, arrays))
    return bytes(net.SerializeToString())
