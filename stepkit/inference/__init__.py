"""A trained step: loads it, evaluates, predicts and exports."""
