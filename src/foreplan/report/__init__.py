"""Plots, video and self-contained HTML pages."""
