"""Checking and converting what callers give: answers, actors, comments and JSON input."""
