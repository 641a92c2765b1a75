"""Other libraries' checkpoints, as the settings and weights of a run."""
