"""Pure folds of the log, for readers. None needs the application's code."""
