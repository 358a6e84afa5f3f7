"""Private. Loading the compiled libraries, and running plugin nodes, models and engines."""
