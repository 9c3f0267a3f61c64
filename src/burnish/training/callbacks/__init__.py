"""What happens around a step: evaluating, logging, diagnosing, saving, and the user's own."""
