"""Speed and memory against the alternatives, as ratios in one run. ``make benchmark`` runs them; pytest does not."""
