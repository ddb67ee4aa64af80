---
# "absent" stops the echo, and purges the package unless its other service is in use.
vnuioa_echo_state: present
# What follows `vnuioa-agent echo`, such as "--ports 24007".
vnuioa_echo_options: ""
# The vnuioa-agent .deb or .rpm on the controller. Empty takes the package from the machine's repositories.
vnuioa_echo_package: ""
# The version to take from the repositories, or "latest". Empty keeps any that is installed.
vnuioa_echo_version: ""
