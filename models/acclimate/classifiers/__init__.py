"""The user's model and the extractors: loading, labels and export. `labels` needs no torch."""
