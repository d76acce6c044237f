"""Tensors, nodes and graphs, and what each operator computes."""
