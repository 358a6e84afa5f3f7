"""Private. The operators: their inputs, attributes, layouts and type combinations."""
