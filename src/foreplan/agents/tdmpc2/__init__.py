"""TD-MPC2 (Hansen et al., 2024): a latent model with a value and a policy, planned in with MPPI."""
