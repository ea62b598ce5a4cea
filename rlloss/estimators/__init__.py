"""The value estimators. The public names import from ``rlloss`` itself."""
