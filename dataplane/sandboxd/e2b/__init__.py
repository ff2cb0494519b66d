"""The half of E2B's protocol that is served inside a sandbox, as adapters over the core."""
