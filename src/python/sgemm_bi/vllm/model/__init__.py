"""The served model, which needs nothing of vLLM's."""
