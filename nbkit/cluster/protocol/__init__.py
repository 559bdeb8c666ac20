"""What a notebook and a worker send each other, and how it becomes bytes."""
