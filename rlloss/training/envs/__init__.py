"""Environments, and what a policy needs to know of them."""
