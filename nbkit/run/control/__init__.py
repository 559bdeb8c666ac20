"""The training loop, the commands that steer it, and the drivers that deliver them."""
