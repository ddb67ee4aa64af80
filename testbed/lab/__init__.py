"""The lab: a real two-socket KVM hypervisor under emulation, and the tests that need it."""
