"""Private. Spells attention operators and unusual Softmaxes in plain nodes for the matcher."""
