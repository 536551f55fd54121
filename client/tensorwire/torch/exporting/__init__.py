"""From `torch.export` to a program with named sizes."""
