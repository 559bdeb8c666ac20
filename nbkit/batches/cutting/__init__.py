"""How `Crops` gets its windows: the pairs of images, where windows lie, and cutting them."""
