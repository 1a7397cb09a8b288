"""Checkpoints: a module per container, and one reader, loader, saver and checker above them."""
