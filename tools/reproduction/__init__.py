"""The paper's tables: the jobs that each needs, the runners of those jobs, and the comparison of the scores."""
