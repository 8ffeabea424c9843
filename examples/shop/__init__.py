"""A small FastAPI shop whose slow work runs as jobs."""
