"""The jengine command: `commands.py` has the arguments, and a command's own work is in the file of its name."""
