"""Reads a folder in any supported format as COCO, checks it, and loads its images."""
