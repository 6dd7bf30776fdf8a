"""Everything in a step that training can change."""
