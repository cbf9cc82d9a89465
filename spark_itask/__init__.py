"""Interruptible tasks (ITask) for PySpark."""
