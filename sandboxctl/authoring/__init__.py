"""For those who write operators: types from schemas, a new project, and an image of it."""
