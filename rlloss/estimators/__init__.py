"""Value estimators, and the rules by which a batch is read. The public names import from ``rlloss`` itself."""
