"""The supervisor of one node's ranks, and device leases."""
