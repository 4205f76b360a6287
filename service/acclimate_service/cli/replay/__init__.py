"""Streams folders of images at a model, to measure its accuracy and its speed."""
