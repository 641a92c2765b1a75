"""The search for a better or a cheaper planner."""
