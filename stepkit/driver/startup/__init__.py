"""Before the first step: builds, restores, replays the data and chooses the plan."""
