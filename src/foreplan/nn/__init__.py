"""Layers and distributions that agents share."""
