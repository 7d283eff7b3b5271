"""The paper's nets in ordinary PyTorch modules. Prints seconds per training iteration.

Arguments: store, model, device, fp32 or bf16, and optionally a mode of torch.compile. bf16 uses channels_last and
autocast. The images stay on the device. On a GPU, cuDNN autotunes and the optimiser is fused.
"""

import statistics
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from mscan.layers import constraints
from mscan.layers.preprocessing import MEAN, preprocess_pixels
from mscan.layers.records import RecordReader

BATCH_SIZE = 64
PRIOR_ROWS = (0.6, 0, -0.6)


class MultiDilationLayer(nn.Module):
    def __init__(self, channel_count, kernel_size, dilations):
        super().__init__()
        self.branches = nn.ModuleList()
        for dilation in dilations:
            convolution = nn.Conv2d(
                channel_count, 32, kernel_size, padding=kernel_size // 2 * dilation, dilation=dilation
            )
            self.branches.append(nn.Sequential(convolution, nn.BatchNorm2d(32, affine=False)))

    def forward(self, x):
        maps = [branch(x) for branch in self.branches]
        return functional.max_pool2d((torch.cat(maps, 1) if len(maps) > 1 else maps[0]).relu_(), 2)


def build_trunk(pixel_count, feature_size, dropout):
    layers = [MultiDilationLayer(3, 5, [1])]
    layers += [MultiDilationLayer(channel_count, 3, [1, 2, 3]) for channel_count in (32, 96, 96, 96)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(96 * pixel_count, feature_size), nn.Dropout(dropout))


class Net(nn.Module):
    def __init__(self, has_parts, class_count, memory_format):
        super().__init__()
        self.has_parts = has_parts
        self.memory_format = memory_format
        self.register_buffer("mean", torch.from_numpy(MEAN))
        self.body = build_trunk(10, 128, 0.7)
        self.classifier = nn.Linear(256 if has_parts else 128, class_count)
        if has_parts:
            self.register_buffer("priors", torch.tensor([[0.9, 0, 0.4, row] for row in PRIOR_ROWS]))
            self.localisation = nn.Sequential(build_trunk(10, 128, 0.5), nn.Linear(128, 12))
            self.parts = nn.ModuleList(build_trunk(6, 64, 0) for _ in PRIOR_ROWS)
            self.part_head = nn.Sequential(nn.Linear(192, 128), nn.Dropout(0.7))

    def compute_part_feature(self, images):
        thetas = self.priors + 0.01 * self.localisation(images).float().view(-1, 3, 4)
        features = []
        loss = 0
        for part, theta, row in zip(self.parts, thetas.unbind(1), PRIOR_ROWS, strict=True):
            zero = torch.zeros_like(theta[:, 0])
            matrix = torch.stack([theta[:, 0], zero, theta[:, 1], zero, theta[:, 2], theta[:, 3]], 1).view(-1, 2, 3)
            grid = functional.affine_grid(matrix, (len(images), 3, 96, 64), align_corners=False)
            crop = functional.grid_sample(images, grid, align_corners=False)
            features.append(part(crop.contiguous(memory_format=self.memory_format)))
            loss = loss + constraints.compute_center_loss(theta, (0, row), 0.5)[0]
            loss = loss + constraints.compute_positive_scale_loss(theta, 0.1)[0]
            loss = loss + constraints.compute_inside_loss(theta, 1)[0]
        return self.part_head(torch.cat(features, 1)), 0.1 * loss

    def forward(self, pixels, labels):
        mirror_mask = torch.rand(len(pixels), 1, 1, 1, device=pixels.device) < 0.5
        images = preprocess_pixels(torch.where(mirror_mask, pixels.flip(3), pixels), self.mean)
        images = images.contiguous(memory_format=self.memory_format)
        feature = self.body(images)
        loss = 0
        if self.has_parts:
            part_feature, loss = self.compute_part_feature(images)
            feature = torch.cat([feature, part_feature], 1)
        return loss + functional.cross_entropy(self.classifier(feature), labels)


def main(store, model, device, precision, compile_mode=None):
    is_gpu = device != "cpu"
    torch.backends.cudnn.benchmark = True
    reader = RecordReader(store, "train")
    pixels, labels = (torch.from_numpy(array).to(device) for array in reader.read_records(np.arange(len(reader))))
    memory_format = torch.channels_last if precision == "bf16" else torch.contiguous_format
    net = Net(model == "fusion", int(labels.max()) + 1, memory_format).to(device, memory_format=memory_format)
    optimiser = torch.optim.SGD(net.parameters(), 0.001, momentum=0.9, weight_decay=0.005, fused=is_gpu)
    compute_loss = torch.compile(net, mode=compile_mode) if compile_mode else net
    steps_per_sample = 50 if is_gpu else 1  # A GPU is synchronised only between samples.
    durations = []
    for _ in range(8):
        start_time = time.perf_counter()
        for _ in range(steps_per_sample):
            indices = torch.randint(len(labels), (BATCH_SIZE,), device=device)
            optimiser.zero_grad()
            with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=precision == "bf16"):
                loss = compute_loss(pixels[indices], labels[indices])
            loss.backward()
            optimiser.step()
        loss.item()
        durations.append((time.perf_counter() - start_time) / steps_per_sample)
    print(statistics.median(durations[len(durations) // 2 :]))


if __name__ == "__main__":
    main(*sys.argv[1:])
