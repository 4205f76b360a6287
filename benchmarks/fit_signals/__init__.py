"""Refits the signals that need no labels, and scores them."""
