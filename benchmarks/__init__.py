"""The workloads, once for each implementation. `make bench` runs them side by side."""
