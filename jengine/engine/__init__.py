"""The engine, its state and the step that it compiles."""
