"""Keys, coefficients, freezing and calls, and the private APIs of tensordict and TorchRL that they need."""
