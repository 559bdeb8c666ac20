"""Engines that share each batch between workers."""
