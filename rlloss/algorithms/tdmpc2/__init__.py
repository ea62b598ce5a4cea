"""TD-MPC2: a latent model that is trained for control, on TorchRL's networks."""
