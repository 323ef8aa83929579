"""PyTorch's side of the check, which runs in a process of its own."""
