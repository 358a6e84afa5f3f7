"""Private. Changes of a model that keep its structure: expansion, half precision and widening."""
