"""Finding threads by their status, values and errors, and keeping the search index whole."""
