"""Several daemons as one cache."""

from attnd._cluster.cluster import Cluster
from attnd._cluster.opening import open_groups

__all__ = ["Cluster", "open_groups"]
