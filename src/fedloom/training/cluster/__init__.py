"""Work in other processes, on this machine or through Ray. Ray is imported only once it is asked for."""

from fedloom.training.cluster.settings import Ray

__all__ = ["Ray"]
