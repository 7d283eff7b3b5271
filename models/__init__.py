"""Trained models: each directory holds weights, deploy net, settings, log and scores."""
