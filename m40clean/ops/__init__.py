"""Point primitives. `cpu` and `cuda` hold the kernels; `points` picks one for a tensor."""
