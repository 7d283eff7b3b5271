import json

import numpy as np

from mscan.layers.records import RecordReader


def read_manifest(store):
    return json.loads((store / "manifest.json").read_text())


def read_subset(store, subset, split=None):
    """Return all pixels and labels of a subset."""
    reader = RecordReader(store, subset, split)
    return reader.read_records(np.arange(len(reader)))
