"""Reads lists of images and of classes, with no torch. The commands are built on it."""

from acclimate.classifiers.folders import is_folder, scan_images, walk_images
from acclimate.classifiers.image_lists import SCORES_WANTED, is_image_list, read_image_list
from acclimate.classifiers.label_files import read_names

__all__ = [
    "SCORES_WANTED",
    "is_folder",
    "is_image_list",
    "read_image_list",
    "read_names",
    "scan_images",
    "walk_images",
]
