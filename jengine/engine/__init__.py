"""The engine, its state and the programs that it compiles."""
