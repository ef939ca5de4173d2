"""Ways to watch a run. None of them changes what it trains."""
