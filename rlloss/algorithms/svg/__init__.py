"""Stochastic value gradients."""
