"""libvirt's calls, XML and files."""
