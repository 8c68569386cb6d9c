"""Database servers for the tests. Each module has `serve()`, which yields an object with `fresh_url()`."""
