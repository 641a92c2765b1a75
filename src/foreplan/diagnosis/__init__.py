"""Whether the model or the planner limits a run's return."""
