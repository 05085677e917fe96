"""One module for each workload. It defines `workload`, and imports each contender's library lazily."""
