"""An interpreter of Caffe net and solver files on PyTorch. It defines no network of its own."""
