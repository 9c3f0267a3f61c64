"""Quicker stand-ins for the layers of a model. Each gives the same result, to rounding."""
