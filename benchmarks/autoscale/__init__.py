"""GPU-hours and attainment over a day, for the planner and for other rules."""
