"""Kept volumes: reporting, measuring, exporting, importing and deleting them."""
