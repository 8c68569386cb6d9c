"""Long-term memory: items that outlive a thread, in namespaces."""
