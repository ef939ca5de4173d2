"""`jengine doctor`: small cases that check this machine, each in a process of its own."""
