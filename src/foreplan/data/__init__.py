"""The episode store and its windows."""
