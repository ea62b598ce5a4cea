"""Whole training runs, and the ``rlloss`` command."""
