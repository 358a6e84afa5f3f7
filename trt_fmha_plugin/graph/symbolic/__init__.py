"""What can be proved about a graph for every input shape: shapes, small values and elements."""
