"""The notebook's side: its view of the workers, its sessions, and the driver of a remote run."""
