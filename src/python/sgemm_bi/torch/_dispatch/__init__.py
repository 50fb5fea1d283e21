"""Puts the mode's kernels into PyTorch's dispatcher, and takes them out."""
