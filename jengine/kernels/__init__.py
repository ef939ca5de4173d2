"""The operations that decide speed, each with a portable form."""
