"""The networks, their weights files, and inference. `registry` and `card` need no PyTorch."""
