"""Turns plain data into matplotlib figures, for a live panel and for a paper alike.

This code runs off the main thread, so it uses neither pyplot nor mathtext, whose parser is
shared between figures and not thread-safe.
"""
