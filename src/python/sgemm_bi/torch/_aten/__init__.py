"""PyTorch's operators in terms of the ops, and reports for those that have none."""
