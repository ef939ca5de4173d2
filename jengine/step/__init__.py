"""One call on the devices: the schedule's loop over the stages, the head and the loss."""
