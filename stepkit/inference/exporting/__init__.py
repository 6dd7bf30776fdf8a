"""`stepkit.export`: writes a step's models as files that need no stepkit."""
