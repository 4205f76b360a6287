"""Puts a real server, with small models, through kills, overload, long use and bad input."""
