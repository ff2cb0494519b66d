"""What a template means: the Sandboxes made from it, and the policy that confines them."""
