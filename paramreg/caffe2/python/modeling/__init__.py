"""Parameter declarations, initializers and sharing rules."""
