"""Puts models and optimizers in shared memory, and checks that the workers have left them there."""
