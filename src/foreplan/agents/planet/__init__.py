"""PlaNet (Hafner et al., 2019): a recurrent state-space model, planned in with CEM."""
