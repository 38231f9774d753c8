"""A folder on disk -> COCO for each split and view -> checked frames and their pixels."""
