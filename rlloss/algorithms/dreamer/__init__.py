"""DreamerV3: its world model, networks, terms and optimiser."""
