"""The one loop that joins a scheduler to a backend, and what goes into it and comes out."""
