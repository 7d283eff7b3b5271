"""The Caffe data layer. Unlike the stock ``Data`` layer, it reshuffles each epoch and resumes at the right batch."""

from __future__ import annotations

import json
import os
from typing import Any

import caffe
import numpy as np

from mscan.layers.augmentation import apply_transforms, draw_transforms
from mscan.layers.batches import FIRST_ITERATION_VARIABLE, DataLayerConfig
from mscan.layers.preprocessing import preprocess_pixels
from mscan.layers.records import RecordReader
from mscan.layers.reporting import print_exceptions
from mscan.layers.solver_checks import check_classifier_size, check_snapshot_format, read_running_solver
from mscan.prototxt.schema import Message


class ShuffledData(caffe.Layer):
    """Tops: preprocessed images and labels. ``param_str``: the fields of ``DataLayerConfig`` as a JSON object."""

    @print_exceptions()
    def setup(self, bottom: Any, top: Any) -> None:
        self.config = DataLayerConfig(**json.loads(self.param_str))
        self.reader = RecordReader(self.config.store, self.config.subset, self.config.split)
        self.image_shape = self.reader.read_image_shape()
        self.batch_index = 0
        if self.phase == caffe.TRAIN:
            self.batch_index = int(os.environ.get(FIRST_ITERATION_VARIABLE, 0))
            solver_and_net = read_running_solver()
            if solver_and_net:
                self._apply_solver(*solver_and_net)

    def _apply_solver(self, solver: Message, net: Message) -> None:
        self.batch_index *= solver.iter_size
        check_snapshot_format(solver, net)
        for layer in net.layer:
            if layer.python_param.param_str == self.param_str:
                check_classifier_size(net, layer.top[1], self.reader.count_classes())

    def reshape(self, bottom: Any, top: Any) -> None:
        top[0].reshape(self.config.batch_size, *self.image_shape)
        top[1].reshape(self.config.batch_size)

    @print_exceptions()
    def forward(self, bottom: Any, top: Any) -> None:
        indices, mirror_mask = self.config.plan_batch(self.batch_index, len(self.reader))
        pixels, labels = self.reader.read_records(indices)
        pixels[mirror_mask] = pixels[mirror_mask, :, :, ::-1]
        images = preprocess_pixels(pixels)
        if self.config.has_augmentation:
            images = apply_transforms(images, draw_transforms(self.config, self.batch_index), np)
        top[0].data[...] = images
        top[1].data[...] = labels
        self.batch_index += 1

    def backward(self, top: Any, propagate_down: Any, bottom: Any) -> None:
        """The layer has no bottoms and no parameters."""
