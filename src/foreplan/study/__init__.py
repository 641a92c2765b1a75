"""Paired comparisons of planner settings."""
