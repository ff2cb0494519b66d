"""Archives, as a user asks for them, lists them and restores them."""
