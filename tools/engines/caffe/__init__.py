"""Real Caffe: finding or installing it, and computing features with pycaffe."""
