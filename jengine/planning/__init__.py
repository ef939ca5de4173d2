"""What a run will need, worked out without weights or devices."""
