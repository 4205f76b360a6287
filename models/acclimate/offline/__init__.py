"""Source-free retraining on a folder of unlabelled images (Tejero-de-Pablos et al., ECCV 2024)."""
