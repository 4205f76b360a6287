"""acclimate beside the servers that a user could build on LitServe and mosec."""
