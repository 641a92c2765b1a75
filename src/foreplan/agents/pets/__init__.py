"""PETS (Chua et al., 2018): a probabilistic ensemble, planned in with particles and CEM."""
