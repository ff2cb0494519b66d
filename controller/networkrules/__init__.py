"""Pure functions from network rules to NetworkPolicies, shared by several reconcilers."""
