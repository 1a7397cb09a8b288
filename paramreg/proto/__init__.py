"""Protobuf at the boundary: the message classes, and conversion to and from graphs."""
