"""Reinforcement learning from a reward: `jengine train` with `rl.reward`."""
