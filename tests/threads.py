"""Threads that stand for the processes of a Group, and a dict for the coordinator's store between them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from jengine.parallel import group


class Store:
    def __init__(self):
        self.values, self.changed = {}, threading.Condition()

    def key_value_set_bytes(self, key, value):
        with self.changed:
            assert key not in self.values
            self.values[key] = value
            self.changed.notify_all()

    def blocking_key_value_get_bytes(self, key, milliseconds):
        with self.changed:
            if not self.changed.wait_for(lambda: key in self.values, milliseconds / 1000):
                raise RuntimeError("DEADLINE_EXCEEDED")
            return self.values[key]

    def key_value_dir_get_bytes(self, folder):
        with self.changed:
            return [(key, value) for key, value in self.values.items() if key.startswith(f"{folder}/")]

    key_value_dir_get = key_value_dir_get_bytes

    def key_value_delete(self, folder):
        with self.changed:
            self.values = {key: x for key, x in self.values.items() if not f"{key}/".startswith(f"{folder}/")}

    def key_value_increment(self, key, increment):
        with self.changed:
            self.values[key] = self.values.get(key, 0) + increment
            return self.values[key]


def on_processes(count, function, patience=60):
    """What `function(group)` returns on each."""
    store, groups = Store(), [group.Group(tuple(range(count)), own, patience=patience) for own in range(count)]
    with mock.patch.object(group, "coordinator", lambda: store), ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, groups))
