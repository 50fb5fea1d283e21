"""One module for each op of the C library: its calls on tensors, with their autograd."""
