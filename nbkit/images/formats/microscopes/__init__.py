"""The formats of microscope makers, whose files hold scenes."""
