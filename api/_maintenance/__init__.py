"""Trust, capacity and the feed: work on a whole log, written once above the port."""
