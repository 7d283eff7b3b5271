"""The jobs that prepare a store and train a model on it."""
