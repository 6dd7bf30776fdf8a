"""Why a run diverged: a replay finds the first step that went wrong, and what was not finite in it."""
