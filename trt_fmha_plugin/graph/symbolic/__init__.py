"""Private. What can be proved about a graph for every input shape: shapes and elements."""
