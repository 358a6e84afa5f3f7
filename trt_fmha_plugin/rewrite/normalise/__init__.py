"""Spells attention operators and unusual Softmaxes in the plain nodes that the matcher reads."""
