"""Pruning: describe a family, rank its units, share out a budget, cut, refit and distil."""
