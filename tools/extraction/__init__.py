"""The job that computes a features file from a model and a dataset."""
