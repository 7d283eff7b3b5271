"""A model or a training run on disk: its files, settings, log and snapshots."""
