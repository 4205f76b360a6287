"""Refits the gates of `consensus`."""
