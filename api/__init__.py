"""Foldline: workflows that pause for people, survive crashes and never repeat a call."""
