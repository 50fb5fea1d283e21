"""Makes a model's linear layers and experts multiply in FP8."""
