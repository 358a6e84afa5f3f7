"""Times the kernels, and fits the cost models of the dispatcher. See docs/architecture.md."""
