"""A user's own model as an agent that has nothing to learn."""
