"""Devices, meshes, hosts and memory. The model knows nothing of them."""
