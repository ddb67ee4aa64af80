"""Readers and thin bindings for the kernel and libvirt. Readers take the directory that holds sys/ and proc/."""
