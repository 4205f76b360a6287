"""The way of a request from its images to its answers, whatever carried it."""
