"""The monitor: several may run, and the one that leads evicts dead workers."""

from controlplane.monitor.monitor import Monitor, MonitorSettings

__all__ = ["Monitor", "MonitorSettings"]
