"""Gymnasium environments, one at a time and in batches."""
