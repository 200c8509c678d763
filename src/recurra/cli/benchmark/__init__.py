"""The workloads, peers and timing behind `recurra bench`."""
