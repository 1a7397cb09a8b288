"""Functions from graph to graph: shapes, gradients, partial clones, rewrites, liveness."""
