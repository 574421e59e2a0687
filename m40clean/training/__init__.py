"""Protocols as data, one training loop, and scoring. `protocols` needs no PyTorch."""
