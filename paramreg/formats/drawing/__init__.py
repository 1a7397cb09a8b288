"""Pictures of nets, for Graphviz."""

from paramreg.formats.drawing.dot import save_drawing, to_dot

__all__ = ["save_drawing", "to_dot"]
