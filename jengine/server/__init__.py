"""`jengine serve`: Tinker's API and chat completions, over one copy of a model. See docs/internals/server.md."""
