"""The libvirt hook, which places a guest as it starts. It must never call libvirt, which is waiting for it."""
