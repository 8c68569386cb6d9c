"""Workflows as plain functions: `@entrypoint` is a graph of one node, and `@task` is work recorded in it."""

from foldline.func.entrypoints import entrypoint
from foldline.func.tasks import task

__all__ = ["entrypoint", "task"]
