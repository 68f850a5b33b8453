"""What people see of a run: the terminal, trackers and the report page."""
