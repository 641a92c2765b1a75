"""SimPLe (Kaiser et al., 2020): PPO inside a learned video model."""
