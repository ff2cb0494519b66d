"""Generate CustomResourceDefinitions from typed kinds."""
