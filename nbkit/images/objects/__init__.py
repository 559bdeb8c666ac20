"""Single objects: from label images to the maps that a model learns, and back to objects."""
