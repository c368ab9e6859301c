"""The parts of `python -m scatterops`."""
