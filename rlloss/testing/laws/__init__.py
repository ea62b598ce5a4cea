"""The laws: mathematics that holds for the losses and estimators of any library."""
