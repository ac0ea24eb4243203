"""Local search over the controllers of one agent or a team, along the exact gradient of their value."""
