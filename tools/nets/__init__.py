"""A Caffe net as data: its files, layers, shapes and rewrites. Nothing here needs an engine."""
