"""The web page that `nbkit dashboard` serves, for somebody who writes no code."""
