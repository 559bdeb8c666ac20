"""Workers on this machine, which `connect` starts when it is given no address."""
