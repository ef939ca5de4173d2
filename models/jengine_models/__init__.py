"""Model families. Each registers under the jengine.models entry-point group."""
