"""The functions behind `brew`."""
