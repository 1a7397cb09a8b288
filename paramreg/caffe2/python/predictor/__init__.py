"""Exporting a trained net with its parameters, and loading it back."""
