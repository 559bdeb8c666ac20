"""What takes training steps: the `Engine` protocol, and its implementations."""
