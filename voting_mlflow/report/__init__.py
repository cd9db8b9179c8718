"""Rendering of results as HTML, SVG and terminal text."""
