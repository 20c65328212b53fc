"""What every process shares: settings, records, errors, and the care of child processes."""
