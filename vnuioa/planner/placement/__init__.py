"""Where each guest's vCPUs and memory should be."""
