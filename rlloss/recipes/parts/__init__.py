"""What the recipes of one family share. A copy of such a recipe imports it from here."""

__all__ = ["curiosity", "dreamer", "language", "offline", "pixels", "trust_region", "value_gradients"]
