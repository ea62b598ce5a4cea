"""Checks and Hypothesis strategies to run on your own losses."""
