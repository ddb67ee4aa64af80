---
# "absent" stops the agent, and purges the package unless its other service is in use.
vnuioa_agent_state: present
# What follows `vnuioa-agent run`, such as "--ports glusterfs".
vnuioa_agent_options: ""
# The vnuioa-agent .deb or .rpm on the controller. Empty takes the package from the machine's repositories.
vnuioa_agent_package: ""
# The version to take from the repositories, or "latest". Empty keeps any that is installed.
vnuioa_agent_version: ""
