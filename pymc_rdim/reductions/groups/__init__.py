"""Independent groups, integrated out one by one."""
