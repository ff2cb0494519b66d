"""The controller framework. It works for any kind, and knows none of the sandbox kinds."""
