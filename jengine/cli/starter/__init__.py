"""The files that `jengine init` writes. configs/quickstart.yaml trains on the same chats."""
