"""A marketplace on FastAPI, SQLAlchemy and PostgreSQL. README.md says how to run it."""
