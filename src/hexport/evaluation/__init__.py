"""Sets a file beside PyTorch by the measure of its task."""
