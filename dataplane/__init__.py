"""What carries commands and files: `sandbox-router`, and `sandboxd` inside each sandbox."""
