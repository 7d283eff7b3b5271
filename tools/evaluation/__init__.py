"""The features file, its CMC and mAP scores with their uncertainty, and the paper's published scores."""
