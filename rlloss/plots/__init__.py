"""Pictures of runs and policies. Needs the ``plot`` extra."""
